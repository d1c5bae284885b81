// What gpuadmitd does in place of serving. Each returns the text to print.
#pragma once

#include <string>

#include "daemon/service/options.h"

namespace gpuadmit::daemon {

// Asks the driver too, since a size can be wrong only for a given GPU.
Result<std::string> check_config(const Options& options);
Result<std::string> print_records(const Options& options);

}  // namespace gpuadmit::daemon
