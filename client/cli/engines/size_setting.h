// The kinds of setting by which an engine sizes itself, and their values for a grant.
#pragma once

#include <string>
#include <vector>

#include "core/base/units.h"

namespace gpuadmit::cli {

// A grant as one of its GPUs has it.
struct GrantedGpu {
  Bytes granted = 0;
  Bytes visible = 0;
  Bytes free = 0;  // at launch
  double ceiling = 1;
};

enum class SizeSetting {
  kShareOfTotal,
  kShareOfFree,
  kShareWithNeighbours,  // of the total, for the engine and all that is there already
  kBytesToLeave,
  kMibToLeave,  // one figure for each GPU
  kGibToLeave,
};

inline bool is_share(SizeSetting kind) { return kind < SizeSetting::kBytesToLeave; }

// The value that keeps the engine inside the grant.
std::string setting_value(SizeSetting kind, const std::vector<GrantedGpu>& gpus);
// `origin` names where the user set the size setting to `value`.
Status check_setting(SizeSetting kind, const std::vector<GrantedGpu>& gpus,
                     const std::string& origin, const std::string& value);

}  // namespace gpuadmit::cli
