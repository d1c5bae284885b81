// One memory as NVML shows it, whether a whole GPU's or a MIG instance's: its size, what is free,
// who uses it, and the compute mode that says who may.
#pragma once

#include <map>
#include <optional>
#include <span>

#include "core/base/units.h"
#include "daemon/probe/nvml_calls.h"

namespace gpuadmit::probe {

struct ProcessLists {
  struct Entry {
    Bytes bytes = 0;
    bool computes = false;
    bool operator==(const Entry&) const = default;
  };
  std::map<unsigned, Entry> by_pid;
  bool has_mps_client = false;
  bool operator==(const ProcessLists&) const = default;
};

struct MemoryUse {
  std::optional<Bytes> free;
  ProcessLists lists;
  bool operator==(const MemoryUse&) const = default;
};

// What one GPU's last reading showed, by the id of each MIG instance, or under 0 for the whole.
using LastUses = std::map<unsigned, MemoryUse>;

void describe_memory(const os::Library& nvml, nvmlDevice_t device, Opened& opened);
// `devices` all share the memory that `opened` describes. Of each process, it gives only what the
// driver knows.
void read_memory(const os::Library& nvml, std::span<const nvmlDevice_t> devices,
                 const Opened& opened, bool unified, LastUses& last_uses, Reading& reading);
// Fails the reading, and asks for a new probe.
void note_change(Reading& reading, const char* what);

}  // namespace gpuadmit::probe
