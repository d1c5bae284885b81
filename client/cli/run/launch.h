// Turns the user's command and a grant into what is really run.
#pragma once

#include "client/cli/run/preflight.h"
#include "gpuadmit/v1/types.pb.h"
#include "os/spawn.h"

namespace gpuadmit::cli {

struct Launch {
  os::Command command;
  std::string ready_url;
  Argv warnings;
};

Result<Launch> plan(const Arguments& arguments, const Preflight& preflight, const v1::Grant& grant,
                    std::vector<GrantedGpu> gpus);

}  // namespace gpuadmit::cli
