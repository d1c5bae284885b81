#include "daemon/probe/nvml_memory.h"

#include <algorithm>
#include <vector>

#include "core/device/record.h"
#include "daemon/probe/kernel_files.h"
#include "proto/fields.h"

namespace gpuadmit::probe {
namespace {

constexpr unsigned kMostListed = 65536;

struct Figures {
  std::optional<Bytes> total;
  std::optional<Bytes> reserved;
  std::optional<Bytes> free;
};

// Drivers 535.43 to 535.86 write oversized entries from _v3, so it is only the second choice.
using Versions = std::array<const char*, 2>;
constexpr Versions kCompute = {"nvmlDeviceGetComputeRunningProcesses_v2",
                               "nvmlDeviceGetComputeRunningProcesses_v3"};
constexpr Versions kGraphics = {"nvmlDeviceGetGraphicsRunningProcesses_v2",
                                "nvmlDeviceGetGraphicsRunningProcesses_v3"};
constexpr Versions kMps = {"nvmlDeviceGetMPSComputeRunningProcesses_v2",
                           "nvmlDeviceGetMPSComputeRunningProcesses_v3"};

// A figure that cannot be true is left out.
nvmlReturn_t read_figures(const os::Library& nvml, nvmlDevice_t device, Figures& out) {
  nvmlMemory_v2_t memory{.version = nvmlMemory_v2};
  nvmlReturn_t result = GPUADMIT_NVML(nvmlDeviceGetMemoryInfo_v2, device, &memory);
  if (unsupported(result)) {
    nvmlMemory_t first{};
    result = GPUADMIT_NVML(nvmlDeviceGetMemoryInfo, device, &first);
    memory = {.total = first.total, .reserved = kMaxBytes, .free = first.free};
  }
  if (result == NVML_SUCCESS && memory.total > 0 && memory.total <= core::kMaxDeviceBytes) {
    const auto within_total = [&](Bytes bytes) {
      return bytes <= memory.total ? std::optional(bytes) : std::nullopt;
    };
    out = {memory.total, within_total(memory.reserved), within_total(memory.free)};
  }
  return result;
}

nvmlReturn_t read_list(const os::Library& nvml, nvmlDevice_t device, const Versions& versions,
                       std::vector<nvmlProcessInfo_v2_t>& entries) {
  using List = decltype(nvmlDeviceGetComputeRunningProcesses_v2);
  nvmlReturn_t result = NVML_ERROR_NOT_SUPPORTED;
  for (const char* name : versions) {
    for (unsigned room = 16; room <= kMostListed; room *= 4) {
      unsigned count = room;
      entries.assign(2 * std::size_t{room}, {});  // for those oversized entries
      result = os::call_or<List>(nvml.find(name), NVML_ERROR_FUNCTION_NOT_FOUND, device, &count,
                                 entries.data());
      entries.resize(result == NVML_SUCCESS ? std::min(count, room) : 0);
      if (result != NVML_ERROR_INSUFFICIENT_SIZE) {
        break;
      }
    }
    if (!unsupported(result)) {
      break;
    }
  }
  return result;
}

// Succeeds if the compute list could be read. A process on several lists has one figure, and none
// where it is above `most`.
nvmlReturn_t read_lists(const os::Library& nvml, nvmlDevice_t device, Bytes most,
                        ProcessLists& lists) {
  nvmlReturn_t of_compute = NVML_SUCCESS;
  std::vector<nvmlProcessInfo_v2_t> entries;
  for (const Versions* kind : {&kCompute, &kGraphics, &kMps}) {
    const nvmlReturn_t result = read_list(nvml, device, *kind, entries);
    if (is_fault(result)) {
      return result;
    }
    of_compute = kind == &kCompute ? result : of_compute;
    for (const nvmlProcessInfo_v2_t& entry : entries) {
      ProcessLists::Entry& listed = lists.by_pid[entry.pid];
      listed.bytes =
          std::max<Bytes>(listed.bytes, entry.usedGpuMemory <= most ? entry.usedGpuMemory : 0);
      listed.computes = listed.computes || kind != &kGraphics;
      lists.has_mps_client = lists.has_mps_client || kind == &kMps;
    }
  }
  return of_compute;
}

std::optional<std::uint32_t> compute_mode(const os::Library& nvml, nvmlDevice_t device) {
  nvmlComputeMode_t mode = NVML_COMPUTEMODE_DEFAULT;
  if (GPUADMIT_NVML(nvmlDeviceGetComputeMode, device, &mode) != NVML_SUCCESS) {
    return std::nullopt;
  }
  switch (mode) {
    case NVML_COMPUTEMODE_DEFAULT:
      return static_cast<std::uint32_t>(core::ComputeMode::kDefault);
    case NVML_COMPUTEMODE_EXCLUSIVE_THREAD:
    case NVML_COMPUTEMODE_EXCLUSIVE_PROCESS:
      return static_cast<std::uint32_t>(core::ComputeMode::kExclusiveProcess);
    case NVML_COMPUTEMODE_PROHIBITED:
      return static_cast<std::uint32_t>(core::ComputeMode::kProhibited);
    default:
      return std::nullopt;
  }
}

// It keeps the smaller of this figure and the reading's.
void read_free(const os::Library& nvml, nvmlDevice_t device, const Opened& opened, bool unified,
               Reading& reading) {
  const Outcome<Reading> outcome{reading};
  Figures figures;
  outcome.needed(read_figures(nvml, device, figures));
  std::optional<Bytes> free = figures.free;
  if (unified) {
    free = host_memory(nvml, "MemAvailable");
  } else if (free && opened.has_numa_node()) {
    const Bytes available = available_in_node(nvml, opened.numa_node()).value_or(0);
    // A node that is larger than the GPU is the CPU's.
    free = available <= figures.total ? std::max(*free, available) : free;
  }
  if (free && (!reading.has_free_bytes() || *free < reading.free_bytes())) {
    reading.set_free_bytes(*free);
  }
  // An instance that is made anew can have its old UUID and another size.
  if (figures.total && (opened.has_total_bytes()
                            ? opened.has_gpu_instance_id() && figures.total != opened.total_bytes()
                            : !unified)) {
    note_change(reading, "its size");
  }
}

}  // namespace

void note_change(Reading& reading, const char* what) {
  reading.set_changed(true);
  Outcome<Reading>{reading}.fail(cat(what, " has changed"));
}

void describe_memory(const os::Library& nvml, nvmlDevice_t device, Opened& opened) {
  const Outcome<Opened> outcome{opened};
  Figures figures;
  outcome.needed(read_figures(nvml, device, figures));
  if (figures.total) {
    opened.set_total_bytes(*figures.total);
  }
  if (figures.reserved) {
    opened.set_reserved_bytes(*figures.reserved);
  }
  ProcessLists lists;
  opened.set_lists_processes(outcome.known(read_lists(nvml, device, 0, lists)));
  if (const auto mode = compute_mode(nvml, device)) {
    opened.set_compute_mode(*mode);
  }
}

void read_memory(const os::Library& nvml, std::span<const nvmlDevice_t> devices,
                 const Opened& opened, bool unified, LastUses& last_uses, Reading& reading) {
  read_free(nvml, devices.front(), opened, unified, reading);
  MemoryUse use{.free = GPUADMIT_GET(reading, free_bytes)};
  for (nvmlDevice_t device : devices) {
    const Bytes most = GPUADMIT_GET(opened, total_bytes).value_or(core::kMaxDeviceBytes);
    Outcome<Reading>{reading}.needed(read_lists(nvml, device, most, use.lists));
  }
  // Memory that is allocated or freed between those calls must count as used. So unless both show
  // just what the last reading did, free memory is read again after the lists.
  MemoryUse& last = last_uses[opened.gpu_instance_id()];
  if (use != last) {
    read_free(nvml, devices.front(), opened, unified, reading);
    last = {GPUADMIT_GET(reading, free_bytes), std::move(use.lists)};
  }
  const ProcessLists& lists = last.lists;
  for (const auto& [pid, listed] : lists.by_pid) {
    ListedProcess& process = *reading.add_listed();
    process.set_pid(pid);
    process.set_bytes(listed.bytes);
    process.set_graphics_only(!listed.computes);
  }
  reading.set_mps_serves(lists.has_mps_client);
  if (const auto mode = compute_mode(nvml, devices.front());
      mode && mode != GPUADMIT_GET(opened, compute_mode)) {
    note_change(reading, "its compute mode");
  }
}

}  // namespace gpuadmit::probe
