// Runs seeded episodes against the ledger until it has taken enough steps.
#include <iostream>

#include "core/base/text.h"
#include "tests/core/simulation/episode.h"

namespace gpuadmit::simulation {
namespace {

// A run this long in which one of the tallied things never happened has not proved enough.
constexpr std::uint64_t kLongRun = 100'000;

int simulate(std::uint64_t first_seed, std::uint64_t wanted_steps) {
  Tally tally;
  std::uint64_t steps = 0;
  std::uint64_t seed = first_seed;
  for (; steps < wanted_steps; ++seed) {
    Episode episode(seed, tally);
    try {
      episode.run();
    } catch (const std::exception& error) {
      std::cout << "FAILED after " << steps + episode.steps() << " steps: " << error.what()
                << "\n  seed " << seed << ", step " << episode.steps() << ": " << episode.doing()
                << "\n  to see it again: --seed " << seed << " --steps 1\n";
      return 1;
    }
    steps += episode.steps();
  }
  std::cout << steps << " steps, seeds " << first_seed << " to " << seed - 1 << "\n";
  int status = 0;
  for (const auto& [what, count] : tally) {
    std::cout << "  " << count << "\t" << what << "\n";
    if (count == 0 && steps >= kLongRun) {
      std::cout << "FAILED: that never happened\n";
      status = 1;
    }
  }
  return status;
}

}  // namespace
}  // namespace gpuadmit::simulation

int main(int argc, char** argv) {
  std::map<std::string_view, std::uint64_t> options = {{"--seed", 1}, {"--steps", 1'000'000}};
  for (int i = 1; i < argc; i += 2) {
    const auto value = gpuadmit::parse_integer<std::uint64_t>(i + 1 < argc ? argv[i + 1] : "");
    if (!options.contains(argv[i]) || value.value_or(0) == 0) {
      std::cerr << "usage: " << argv[0] << " [--seed FIRST] [--steps LEAST], both above 0\n";
      return 2;
    }
    options[argv[i]] = value.value();
  }
  return gpuadmit::simulation::simulate(options["--seed"], options["--steps"]);
}
