// The commands of a shell's script, as far as they can be told without running it.
#pragma once

#include "client/cli/engines/argv.h"

namespace gpuadmit::cli {

struct ShellCommand {
  // With the variables that are known put in. Others stay as they are written, and so do ours.
  Argv words;
  Argv assignments;        // the script's own so far, as NAME=VALUE
  std::string directory;   // relative to the one in which the script started, or empty
  bool is_certain = true;  // not in a branch, a loop or a function
};

// `arguments` are the script's own, from $1 on.
std::vector<ShellCommand> commands_of(std::string_view script, const Argv& arguments);

}  // namespace gpuadmit::cli
