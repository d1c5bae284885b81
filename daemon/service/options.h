// gpuadmitd's command line.
#pragma once

#include <optional>
#include <string>

#include "core/base/result.h"

namespace gpuadmit::daemon {

struct Options {
  std::optional<std::string> config;
  std::string socket;
  std::string state_dir;
  std::optional<std::string> machine;  // to simulate
  bool check_config = false;
  bool print_records = false;
  bool start_afresh = false;
};

// Or the exit status, after printing the help, the version or what is wrong.
Result<Options, int> parse_options(int argc, char** argv);

}  // namespace gpuadmit::daemon
