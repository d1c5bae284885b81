// The engines that `gpuadmit run` knows, and the knob that keeps each inside a grant.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/units.h"

namespace gpuadmit::cli {

using Words = std::vector<std::string>;

// A grant as one of its GPUs has it.
struct Room {
  Bytes granted = 0;
  Bytes visible = 0;
  Bytes free = 0;  // at launch
  double ceiling = 1;
};

enum class Knob {
  kShareOfTotal,
  kShareOfFree,
  kMibToLeaveFree,
};

struct Engine {
  std::string name;
  Words programs;  // by which it is recognised
  Words modules;   // and after `python -m`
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

std::string base_name(const std::string& path);
// Whether it runs another program, which stands somewhere among its arguments.
bool is_launcher(std::string_view program);

const std::vector<Engine>& engines();
// Null for "none".
const Engine* engine_named(std::string_view name);
const Engine* recognise(const Words& command);
std::string engine_names();
Result<std::string> parse_engine_name(std::string_view text);

// The value that keeps the engine inside the grant.
std::string knob_value(Knob knob, const std::vector<Room>& rooms);
// `origin` names where the user set the knob to `value`.
Status check_knob(Knob knob, const std::vector<Room>& rooms, const std::string& origin,
                  const std::string& value);

}  // namespace gpuadmit::cli
