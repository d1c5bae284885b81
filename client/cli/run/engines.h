// The inference engines that `gpuadmit run` knows, and how it recognises each.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/cli/run/argv.h"
#include "client/cli/run/size_setting.h"

namespace gpuadmit::cli {

struct Engine {
  std::string name;
  Argv programs;  // by which it is recognised
  Argv modules;   // and after `python -m`
  Argv clients;   // subcommands that load no model, and so have no size setting
  SizeSetting size_setting = SizeSetting::kShareOfTotal;
  Argv flags;      // the size setting's spellings; the first is ours
  Argv variables;  // the same in the environment
  Argv bypasses;   // flags or variables that size it some other way, perhaps "=VALUE|VALUE"
  Argv pins;       // those that fix a size which the size setting would have chosen, unless "auto"
  bool gated = false;
  int port = 0;  // of its /health route
  std::string port_variable;
  std::string host_variable;
  bool wants_ordinals = false;  // in CUDA_VISIBLE_DEVICES
};

const std::vector<Engine>& engines();
// Null for "none".
const Engine* engine_named(std::string_view name);
const Engine* recognise(const Argv& command);
std::string engine_names();
Result<std::string> parse_engine_name(std::string_view text);

}  // namespace gpuadmit::cli
