#include "daemon/probe/inventory.h"

#include <algorithm>
#include <set>

#include "core/base/text.h"
#include "proto/fields.h"

namespace gpuadmit::probe {
namespace {

// Two threads work for each device: the coordinator's, and the device's own in the probe.
constexpr std::uint32_t kThreadsPerDevice = 2;

void note_missing_sources(const Opened& opened, const Cuda& cuda, const CudaDevice* in_cuda,
                          core::DiscoveredDevice& device) {
  if (in_cuda == nullptr) {
    device.missing_sources.push_back(cuda.problem().empty() ? "CUDA does not list it"
                                                            : "CUDA is missing: " + cuda.problem());
    device.missing_may_return = !cuda.library_absent();
  }
  if (!opened.lists_processes()) {
    device.missing_sources.emplace_back("NVML gives no per-process use");
  }
  if (!opened.has_total_bytes() && device.cuda_total_bytes && !device.facts.integrated) {
    device.missing_sources.emplace_back("NVML gives no free figure");
  }
  if (!opened.reports_xids()) {
    device.missing_sources.emplace_back("NVML reports no Xids");
  }
}

Found join_facts(const Hello& hello, const Opened& opened, const Cuda& cuda) {
  Found found{.problem = opened.failure().message(), .fault = opened.failure().fault()};
  core::DiscoveredDevice& device = found.device;
  core::DeviceFacts& facts = device.facts;
  device.model_name = GPUADMIT_GET(opened, name);
  device.uuid = GPUADMIT_GET(opened, uuid);
  device.nvml_total_bytes = GPUADMIT_GET(opened, total_bytes);
  device.nvml_reserved_bytes = GPUADMIT_GET(opened, reserved_bytes);
  device.host_total_bytes = hello.host_total_bytes();
  device.worker_count = kThreadsPerDevice;
  facts.pci_address = GPUADMIT_GET(opened, pci_address);
  facts.minor_number = GPUADMIT_GET(opened, minor_number);
  facts.mig_mode = GPUADMIT_GET(opened, mig_mode);
  facts.driver_version = GPUADMIT_GET(hello, driver_version);
  facts.cuda_version = GPUADMIT_GET(hello, cuda_version);

  std::string capability = opened.compute_capability();
  const CudaDevice* in_cuda = find_in(cuda, opened);
  if (in_cuda != nullptr) {
    device.cuda_total_bytes = GPUADMIT_GET(*in_cuda, total_bytes);
    facts.sm_count = GPUADMIT_GET(*in_cuda, sm_count);
    facts.integrated = in_cuda->integrated();
    capability = GPUADMIT_GET(*in_cuda, compute_capability).value_or(capability);
    found.id = in_cuda->uuid();
  }
  if (const auto parsed = parse_capability(capability)) {
    facts.compute_capability = *parsed;
  }
  found.id = device.uuid.value_or(found.id.empty() ? opened.pci_address() : found.id);
  note_missing_sources(opened, cuda, in_cuda, device);
  return found;
}

}  // namespace

const CudaDevice* find_in(const Cuda& cuda, const Opened& device) {
  // For a GPU in MIG mode CUDA describes one instance, not the GPU.
  for (const CudaDevice& one : cuda.devices()) {
    const bool same = device.has_uuid() && one.has_uuid()
                          ? lowercase(device.uuid()) == lowercase(one.uuid())
                          : device.has_pci_address() && device.pci_address() == one.pci_address();
    if (same && !device.mig_mode()) {
      return &one;
    }
  }
  return nullptr;
}

Inventory make_inventory(const Hello& hello, const std::vector<std::optional<Opened>>& devices,
                         const Cuda& cuda) {
  Inventory inventory;
  std::map<std::uint32_t, std::uint32_t> cuda_ordinals;  // by index
  std::set<std::uint32_t> taken;
  for (std::uint32_t index = 0; index < devices.size(); ++index) {
    const std::optional<Opened>& opened = devices[index];
    Found found = opened ? join_facts(hello, *opened, cuda)
                         : Found{.problem = "a call to the driver about it hangs"};
    found.index = index;
    if (found.id.empty()) {
      found.id = cat("index:", index);
    }
    if (const CudaDevice* in_cuda = opened ? find_in(cuda, *opened) : nullptr) {
      taken.insert(cuda_ordinals[index] = in_cuda->ordinal());
    }
    inventory.push_back(std::move(found));
  }
  std::ranges::stable_sort(inventory, {}, [](const Found& found) {
    const std::string address = found.device.facts.pci_address.value_or("");
    return std::tuple(address.empty(), address.size(), address);
  });
  std::uint32_t spare = 0;
  for (Found& found : inventory) {
    while (taken.contains(spare)) {
      ++spare;
    }
    const auto known = cuda_ordinals.find(found.index);
    found.device.ordinal = known == cuda_ordinals.end() ? spare++ : known->second;
  }
  return inventory;
}

core::Sample sample_of(const Reading& reading) {
  core::Sample sample{reading.serial(), GPUADMIT_GET(reading, free_bytes)};
  for (const Process& process : reading.processes()) {
    core::GpuProcess& out = sample.processes.emplace_back();
    out = {{process.pids(0), process.start_ticks(0)},
           {},
           process.bytes(),
           process.user(),
           process.name(),
           {process.cgroups().begin(), process.cgroups().end()}};
    for (int i = 1; i < process.pids_size(); ++i) {
      out.ancestors.push_back({process.pids(i), process.start_ticks(i)});
    }
  }
  return sample;
}

}  // namespace gpuadmit::probe
