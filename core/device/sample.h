// What the driver shows of one device's memory at one moment.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/base/process.h"
#include "core/base/time.h"

namespace gpuadmit::core {

struct GpuProcess {
  ProcessId id;                      // start_ticks is 0 where /proc no longer has it
  std::vector<ProcessId> ancestors;  // parent first
  Bytes bytes = 0;                   // 0 where the driver does not know
  std::string user;
  std::string name;
  std::vector<std::string> cgroups;  // as cgroups_in() gives them
  bool graphics_only = false;        // it has no CUDA context
  std::optional<std::uint32_t> uid;
  friend bool operator==(const GpuProcess&, const GpuProcess&) = default;
};

struct Sample {
  std::uint64_t serial = 0;  // from Ledger::begin_sample, taken before the driver was asked
  std::optional<Bytes> free_bytes;
  std::vector<GpuProcess> processes;
  bool mps_serves = false;
  // Those that have run work since the last sample. Nothing where the driver cannot tell.
  std::optional<std::vector<std::uint32_t>> active_pids;
  Instant taken;
};

}  // namespace gpuadmit::core
