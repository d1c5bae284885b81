// Turns the user's command and a grant into what is really run. It reads the environment only.
#pragma once

#include "client/cli/arguments.h"
#include "client/cli/run/engines.h"
#include "gpuadmit/v1/types.pb.h"
#include "os/spawn.h"

namespace gpuadmit::cli {

struct Launch {
  os::Command command;
  std::string ready_url;
};

// Names the job, as "vllm serve" or "train.py", where the user gave no --label.
std::string default_label(const Argv& command);

Result<Launch> plan(const Arguments& arguments, const Engine* engine, const v1::Grant& grant,
                    const std::vector<GrantedGpu>& gpus);

}  // namespace gpuadmit::cli
