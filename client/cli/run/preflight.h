// Checks a command before `gpuadmit run` asks for its grant.
#pragma once

#include "client/cli/arguments.h"
#include "client/cli/run/engines.h"

namespace gpuadmit::cli {

// The engine that the command is, or null. It fails for a command that no grant could hold, so
// that nobody waits in the queue to hear that.
Result<const Engine*> preflight(const Arguments& arguments);

}  // namespace gpuadmit::cli
