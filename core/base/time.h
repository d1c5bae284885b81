// Points in time. core/ is handed them, and never reads a clock.
#pragma once

#include <chrono>

#include "core/base/units.h"

namespace gpuadmit::core {

// On a clock that runs from boot, so it keeps its meaning through a restart of the daemon.
using Instant = std::chrono::steady_clock::time_point;
inline constexpr Instant kNever = Instant::max();

inline Instant postponed(Instant deadline, Duration by) {
  return deadline == kNever ? kNever : deadline + by;
}

}  // namespace gpuadmit::core
