// Gets the limit library into a command's processes.
#pragma once

#include "os/spawn.h"

namespace gpuadmit::cli {

// Beside this program, or where an installation has it. Fails for one that could not be loaded.
Result<std::string> find_limit_library();

void preload(const std::string& library, os::Command& command);

// Apptainer shows its command neither our files nor, if told so, our variables. This comes last,
// and hands on what the command has been given.
void pass_into_apptainer(const std::optional<std::string>& library, os::Command& command);

}  // namespace gpuadmit::cli
