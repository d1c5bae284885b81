// One target for each parser that the project wrote. libFuzzer and the seeded test share them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "client/cli/engines/table.h"
#include "core/base/check.h"
#include "core/base/text.h"

namespace gpuadmit::fuzz {

struct Target {
  std::string name;
  // Returns whether the parser accepted the text, and throws if what it made of it is unsound.
  bool (*run)(std::string_view text) = nullptr;
  std::vector<std::string> seeds;  // each is accepted
};

// Some seeds are the files of config/, so this must be called in the root of the repository.
std::vector<Target> targets();
// A part of those.
std::vector<Target> serve_targets();

const cli::EngineTable& shipped_table();

inline void check_message(const std::string& message) {
  invariant(!message.empty() && printable(message) == message, "an error is safe to show");
}

template <class T, class Why>
bool accepted(const Result<T, Why>& result) {
  if (!result) {
    check_message(result.error().message);
  }
  return result.ok();
}

}  // namespace gpuadmit::fuzz
