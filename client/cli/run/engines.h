// The inference engines that `gpuadmit run` knows, and how it recognises each.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/cli/run/knobs.h"
#include "client/cli/run/words.h"

namespace gpuadmit::cli {

struct Engine {
  std::string name;
  Words programs;  // by which it is recognised
  Words modules;   // and after `python -m`
  Words clients;   // subcommands that load no model, and so have no knob
  Knob knob = Knob::kShareOfTotal;
  Words flags;      // the knob's spellings; the first is ours
  Words variables;  // the same in the environment
  Words bypasses;   // flags or variables that size it some other way, perhaps "=VALUE|VALUE"
  Words pins;       // those that fix a size which the knob would have chosen, unless "auto"
  bool gated = false;
  int port = 0;  // of its /health route
  std::string port_variable;
  std::string host_variable;
  bool wants_ordinals = false;  // in CUDA_VISIBLE_DEVICES
};

const std::vector<Engine>& engines();
// Null for "none".
const Engine* engine_named(std::string_view name);
const Engine* recognise(const Words& command);
std::string engine_names();
Result<std::string> parse_engine_name(std::string_view text);

}  // namespace gpuadmit::cli
