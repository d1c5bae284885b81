// Reads the TOML file that describes a simulated machine.
#pragma once

#include <memory>
#include <string>

#include "daemon/sim/machine.h"

namespace gpuadmit::sim {

Result<std::unique_ptr<State>> parse_description(const std::string& file, std::string_view text);
// `name` is a file, or the name of a shipped machine.
Result<std::unique_ptr<State>> load_description(const std::string& name);

}  // namespace gpuadmit::sim
