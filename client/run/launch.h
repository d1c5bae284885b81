// Turns the user's command and a grant into what is really run. It reads the environment only.
#pragma once

#include "client/cli/arguments.h"
#include "client/run/engines.h"
#include "gpuadmit/v1/types.pb.h"
#include "os/spawn.h"

namespace gpuadmit::cli {

struct Launch {
  os::Command command;
  std::string ready_url;
};

// The engine that the command is, or null. It fails for a command that no grant could hold, so
// that nobody waits in the queue to hear that.
Result<const Engine*> examine(const Arguments& arguments);

Result<Launch> plan(const Arguments& arguments, const Engine* engine, const v1::Grant& grant,
                    const std::vector<Room>& rooms);

// As a shell would need it.
std::string shell_quoted(const std::string& word);

}  // namespace gpuadmit::cli
