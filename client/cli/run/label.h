// Names a job, as "vllm serve" or "train.py", where the user gave no --label.
#pragma once

#include "client/cli/engines/argv.h"

namespace gpuadmit::cli {

std::string default_label(const Argv& command);

}  // namespace gpuadmit::cli
