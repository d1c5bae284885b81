// gpuadmitd's command line.
#pragma once

#include <optional>
#include <string>

#include "daemon/settings/settings.h"

namespace gpuadmit::daemon {

struct Options {
  ConfigSource config;
  std::string socket;
  std::string state_dir;
  std::optional<std::string> machine;  // to simulate
  bool is_users_own = false;
  bool check_config = false;
  bool print_records = false;
  bool start_afresh = false;
};

// Or the exit status, after printing the help, the version or what is wrong.
Result<Options, int> parse_options(int argc, char** argv);

}  // namespace gpuadmit::daemon
