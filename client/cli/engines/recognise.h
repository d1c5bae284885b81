// Finds the engine that a command starts, behind whatever launches it.
#pragma once

#include "client/cli/engines/invocation.h"

namespace gpuadmit::cli {

// Its engine is null where there is none. It reads the scripts that the command names.
Invocation recognise(const EngineTable& table, const Argv& command);
// For a command that is said to start this engine.
Invocation invocation_of(const Engine& engine, const Argv& command);

}  // namespace gpuadmit::cli
