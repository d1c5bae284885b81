// Checks a command before `gpuadmit run` asks for its grant, and decides how to hold it to that.
#pragma once

#include "client/cli/arguments.h"
#include "client/cli/engines/invocation.h"

namespace gpuadmit::cli {

// What is known of a command before its grant.
struct Preflight {
  EngineTable table;
  Invocation first_invocation;               // its engine is null where the command starts none
  std::optional<std::string> limit_library;  // to preload; without it, engines are sized
  bool fills_its_grant = false;              // so that `--mem auto:SIZE` means SIZE
  Argv warnings;

  // The engines that the command starts, with their config files read.
  [[nodiscard]] Result<std::vector<Invocation>> invocations(const Arguments& arguments,
                                                            const Argv& command,
                                                            Argv& config_warnings) const;
};

// Fails for a command that no grant could hold, so that nobody waits in the queue to hear that.
Result<Preflight> examine(const Arguments& arguments, bool enforce_by_default);
// Prints each once.
void warn(const Argv& warnings);

}  // namespace gpuadmit::cli
