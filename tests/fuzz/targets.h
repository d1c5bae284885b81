// One target for each parser that the project wrote. libFuzzer and the seeded test share them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace gpuadmit::fuzz {

struct Target {
  std::string name;
  // Returns whether the parser accepted the text, and throws if what it made of it is unsound.
  bool (*run)(std::string_view text) = nullptr;
  std::vector<std::string> seeds;  // each is accepted
};

// Some seeds are the files of config/, so this must be called in the root of the repository.
const std::vector<Target>& targets();

}  // namespace gpuadmit::fuzz
