// The environment in which a process finds the simulated machine instead of a real driver.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "os/paths.h"

namespace gpuadmit::sim {

inline std::map<std::string, std::optional<std::string>> environment(const std::string& directory) {
  const auto first_on = [](const char* variable) {
    const std::string rest = os::environment_variable(variable);
    return os::stand_in_directory() + (rest.empty() ? "" : ":" + rest);
  };
  return {{os::kSimulationVariable, directory},
          {"LD_LIBRARY_PATH", first_on("LD_LIBRARY_PATH")},
          {"PATH", first_on("PATH")}};
}

}  // namespace gpuadmit::sim
