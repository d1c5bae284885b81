// Every command and option, with its help and the place of its value.
#pragma once

#include <CLI/CLI.hpp>

#include "client/cli/arguments.h"

namespace gpuadmit::cli {

// Parsing with `program` then fills in `arguments`.
void declare_commands(CLI::App& program, Arguments& arguments);

}  // namespace gpuadmit::cli
