// The identity of a process.
#pragma once

#include <compare>
#include <cstdint>

namespace gpuadmit::core {

// Pids are reused, so the start time (in clock ticks since boot) is part of the identity.
struct ProcessId {
  std::uint32_t pid = 0;
  std::uint64_t start_ticks = 0;
  friend auto operator<=>(const ProcessId&, const ProcessId&) = default;
};

}  // namespace gpuadmit::core
