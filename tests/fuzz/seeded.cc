// Runs each target on its seeds and on seeded mutations of them, which needs no libFuzzer.
// With a folder for its argument it writes the seeds there instead, as libFuzzer's corpus.
#include <array>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <random>

#include "core/base/check.h"
#include "tests/fuzz/targets.h"

namespace gpuadmit::fuzz {
namespace {

constexpr int kMutantsPerTarget = 1500;

std::string mutant(const std::vector<std::string>& seeds, std::mt19937_64& random) {
  constexpr std::array<std::string_view, 16> kPieces = {
      "0",   "-1", ".", ",", "=",   "\n",      " ",      "\"",
      "'''", "[",  "{", "#", "nan", "\\u001b", "\u00e8", "99999999999999999999"};
  std::string text = seeds[random() % seeds.size()];
  for (std::uint64_t changes = 1 + random() % 3; changes > 0; --changes) {
    const std::size_t at = random() % (text.size() + 1);
    const std::size_t length = random() % 4;
    const std::string& other = seeds[random() % seeds.size()];
    const std::array<std::string, 4> pieces = {"", std::string(1, static_cast<char>(random())),
                                               std::string(kPieces[random() % kPieces.size()]),
                                               other.substr(random() % other.size(), 12)};
    text.replace(at, length, pieces[random() % pieces.size()]);
  }
  return text;
}

bool holds(const Target& target) {
  std::string text;
  try {
    for (const std::string& seed : target.seeds) {
      text = seed;
      invariant(target.run(text), "a seed is accepted");
    }
    std::mt19937_64 random(1);
    int accepted = 0;
    for (int i = 0; i < kMutantsPerTarget; ++i) {
      text = mutant(target.seeds, random);
      accepted += target.run(text) ? 1 : 0;
    }
    std::cout << target.name << ": accepted " << accepted << " of " << kMutantsPerTarget << "\n";
    invariant(accepted > 0 && accepted < kMutantsPerTarget, "the mutants reach both outcomes");
    return true;
  } catch (const std::exception& error) {
    std::cout << "FAILED: " << target.name << ": " << error.what() << "\n  " << printable(text)
              << "\n";
    return false;
  }
}

bool write_seeds(const Target& target, const std::filesystem::path& corpus) {
  std::filesystem::create_directories(corpus / target.name);
  for (std::size_t i = 0; i < target.seeds.size(); ++i) {
    if (!(std::ofstream(corpus / target.name / cat("seed-", i)) << target.seeds[i])) {
      return false;
    }
  }
  return true;
}

}  // namespace
}  // namespace gpuadmit::fuzz

int main(int argc, char** argv) {
  namespace fuzz = gpuadmit::fuzz;
  bool ok = true;
  for (const fuzz::Target& target : fuzz::targets()) {
    ok = (argc > 1 ? fuzz::write_seeds(target, argv[1]) : fuzz::holds(target)) && ok;
  }
  return ok ? 0 : 1;
}
