// Checks a command before `gpuadmit run` asks for its grant, and decides how to hold it to that.
#pragma once

#include "client/cli/arguments.h"
#include "client/cli/engines/invocation.h"

namespace gpuadmit::cli {

struct Approach {
  EngineTable table;
  Invocation first;                    // its engine is null where there is none
  std::optional<std::string> library;  // to preload; without it, engines are sized
  bool fills_its_grant = false;        // so that `--mem auto:SIZE` means SIZE
  Argv warnings;

  // The engines that the command starts, with their config files read.
  [[nodiscard]] Result<std::vector<Invocation>> calls(const Arguments& arguments,
                                                      const Argv& command, Argv& doubts) const;
};

// Fails for a command that no grant could hold, so that nobody waits in the queue to hear that.
Result<Approach> examine(const Arguments& arguments, bool enforce_by_default);
// Prints each once.
void warn(const Argv& warnings);

}  // namespace gpuadmit::cli
