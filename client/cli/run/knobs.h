// The kinds of setting by which an engine sizes itself, and their values for a grant.
#pragma once

#include <string>
#include <vector>

#include "core/base/units.h"

namespace gpuadmit::cli {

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

// The value that keeps the engine inside the grant.
std::string knob_value(Knob knob, const std::vector<Room>& rooms);
// `origin` names where the user set the knob to `value`.
Status check_knob(Knob knob, const std::vector<Room>& rooms, const std::string& origin,
                  const std::string& value);

}  // namespace gpuadmit::cli
