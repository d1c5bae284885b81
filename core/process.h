// The identity of a process, and what a sample says of the processes on one device.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/units.h"

namespace gpuadmit::core {

// Pids are reused, so the start time (in clock ticks since boot) is part of the identity.
struct ProcessId {
  std::uint32_t pid = 0;
  std::uint64_t start_ticks = 0;
  friend auto operator<=>(const ProcessId&, const ProcessId&) = default;
};

struct GpuProcess {
  ProcessId id;                      // start_ticks is 0 where /proc no longer has it
  std::vector<ProcessId> ancestors;  // parent first
  Bytes bytes = 0;                   // 0 where the driver does not know
  std::string user;
  std::string name;
};

struct Sample {
  std::uint64_t serial = 0;  // from Ledger::begin_sample, taken before the driver was asked
  std::optional<Bytes> free_bytes;
  std::vector<GpuProcess> processes;
};

}  // namespace gpuadmit::core
