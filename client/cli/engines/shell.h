// The commands of a shell's script, as far as they can be told without running it.
#pragma once

#include <functional>

#include "client/cli/engines/argv.h"

namespace gpuadmit::cli {

struct ShellCommand {
  // With the variables that are known put in. Others stay as $NAME, and so do ours.
  Argv words;
  Argv assignments;        // the script's own so far, as NAME=VALUE, but for long ones
  std::string directory;   // relative to the one in which the script started, or empty
  bool is_certain = true;  // not where it may be skipped, or has a value that may be another
  bool is_literal = true;  // nothing was put in
};

struct Script {
  std::string_view text;
  std::string folder;  // of its file, if it has one
  Argv arguments;      // from $1 on
};

void for_each_command(const Script& script, const std::function<void(const ShellCommand&)>& use);

}  // namespace gpuadmit::cli
