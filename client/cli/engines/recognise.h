// Finds the engines that a command starts, behind whatever launches them.
#pragma once

#include "client/cli/engines/invocation.h"

namespace gpuadmit::cli {

struct Recognised {
  std::vector<Invocation> calls;  // in their order; or else one that is only hinted at
  Argv texts;                     // of the scripts that were read
};

// It reads the scripts that the command names, and those that they name.
Recognised recognise(const EngineTable& table, const Argv& command);
// For a command that is said to start this engine.
Invocation invocation_of(const Engine& engine, const Argv& command);

}  // namespace gpuadmit::cli
