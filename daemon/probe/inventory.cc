#include "daemon/probe/inventory.h"

#include <algorithm>
#include <map>
#include <set>

#include "core/base/text.h"
#include "proto/fields.h"

namespace gpuadmit::probe {
namespace {

// Two threads work for each device: the coordinator's, and the device's own in the probe.
constexpr std::uint32_t kThreadsPerDevice = 2;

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

auto pci_order(const std::string& address) {
  return std::tuple(address.empty(), address.size(), address);
}

void note_missing_sources(const Opened& gpu, const Opened& opened, core::DiscoveredDevice& device) {
  if (!opened.lists_processes()) {
    device.missing_sources.emplace_back("NVML gives no per-process use");
  }
  if (!opened.has_total_bytes() && device.cuda_total_bytes && !device.facts.integrated) {
    device.missing_sources.emplace_back("NVML gives no free figure");
  }
  if (!gpu.reports_xids()) {
    device.missing_sources.emplace_back("NVML reports no Xids");
  }
}

// `opened` is the GPU itself, or one of its instances.
Found facts_from_nvml(const Hello& hello, const Opened& gpu, const Opened& opened) {
  Found found{
      .id = opened.uuid(), .problem = opened.failure().message(), .fault = gpu.failure().fault()};
  core::DiscoveredDevice& device = found.device;
  core::DeviceFacts& facts = device.facts;
  device.model_name = GPUADMIT_GET(opened, name);
  device.uuid = GPUADMIT_GET(opened, uuid);
  device.nvml_total_bytes = GPUADMIT_GET(opened, total_bytes);
  device.nvml_reserved_bytes = GPUADMIT_GET(opened, reserved_bytes);
  device.host_total_bytes = hello.host_total_bytes();
  device.worker_count = kThreadsPerDevice;
  facts.pci_address = GPUADMIT_GET(gpu, pci_address);
  facts.minor_number = GPUADMIT_GET(gpu, minor_number);
  facts.mig_mode = GPUADMIT_GET(opened, mig_mode);
  facts.driver_version = GPUADMIT_GET(hello, driver_version);
  facts.cuda_version = GPUADMIT_GET(hello, cuda_version);
  facts.sm_count = GPUADMIT_GET(opened, sm_count);
  if (const auto parsed = parse_capability(gpu.compute_capability())) {
    facts.compute_capability = *parsed;
  }
  if (opened.has_compute_mode() && !opened.mig_mode()) {
    facts.compute_mode = static_cast<core::ComputeMode>(opened.compute_mode());
  }
  return found;
}

Found whole_gpu(const Hello& hello, const Opened& opened, const Cuda& cuda) {
  Found found = facts_from_nvml(hello, opened, opened);
  core::DiscoveredDevice& device = found.device;
  core::DeviceFacts& facts = device.facts;
  const CudaDevice* in_cuda = find_in(cuda, opened);
  if (in_cuda != nullptr) {
    device.cuda_total_bytes = GPUADMIT_GET(*in_cuda, total_bytes);
    facts.sm_count = GPUADMIT_GET(*in_cuda, sm_count);
    facts.integrated = in_cuda->integrated();
    if (const auto parsed = parse_capability(in_cuda->compute_capability())) {
      facts.compute_capability = *parsed;
    }
    found.id = device.uuid.value_or(in_cuda->uuid());
  } else if (!opened.mig_mode()) {
    device.missing_sources.push_back(cuda.problem().empty() ? "CUDA does not list it"
                                                            : "CUDA is missing: " + cuda.problem());
    device.missing_may_return = !cuda.library_absent();
  }
  found.id = found.id.empty() ? opened.pci_address() : found.id;
  found.shows_all_instances =
      found.problem.empty() && opened.has_mig_mode() && !opened.hides_instances();
  note_missing_sources(opened, opened, device);
  return found;
}

void add_instances(const Hello& hello, const Opened& gpu, const Found& parent,
                   const std::function<bool(const core::DeviceId&)>& is_known,
                   Inventory& instances) {
  std::map<std::uint32_t, const Opened*> by_id;
  for (const Opened& one : gpu.instances()) {
    const Opened*& chosen = by_id[one.gpu_instance_id()];
    chosen =
        chosen == nullptr || (is_known(one.uuid()) && !is_known(chosen->uuid())) ? &one : chosen;
  }
  for (const auto& [id, opened] : by_id) {
    Found& found = instances.emplace_back(facts_from_nvml(hello, gpu, *opened));
    found.index = parent.index;
    found.device.facts.mig_instance = {parent.id, id, opened->access_file()};
    note_missing_sources(gpu, *opened, found.device);
  }
}

// Nobody could tell which of the two a process would get. One GPU that is listed twice is no harm.
void drop_namesakes(Inventory& inventory) {
  Inventory kept;
  for (Found& found : inventory) {
    const auto first = std::ranges::find(kept, found.id, &Found::id);
    if (first == kept.end()) {
      kept.push_back(std::move(found));
    } else if (const core::DeviceFacts& facts = found.device.facts;
               first->device.facts.pci_address != facts.pci_address ||
               first->device.facts.mig_instance != facts.mig_instance) {
      first->problem = "the driver gives its UUID to another device too";
      // The other may have grants under its real UUID.
      for (Found& gpu : kept) {
        gpu.shows_all_instances = gpu.shows_all_instances && gpu.index != found.index;
      }
    }
  }
  inventory = std::move(kept);
}

}  // namespace

bool cuda_knows_all(const Cuda& cuda, const OpenedGpus& devices) {
  return std::ranges::all_of(devices, [&](const auto& one) {
    return !one || one->has_failure() || one->mig_mode() || find_in(cuda, *one) != nullptr;
  });
}

std::string visible_to_cuda(const OpenedGpus& devices) {
  std::vector<const Opened*> whole;
  bool has_mig = false;
  for (const std::optional<Opened>& one : devices) {
    has_mig = has_mig || (one && one->mig_mode());
    if (one && !one->has_failure() && !one->mig_mode() && one->has_uuid()) {
      whole.push_back(&*one);
    }
  }
  std::ranges::sort(whole, {}, [](const Opened* one) { return pci_order(one->pci_address()); });
  std::vector<std::string> uuids(whole.size());
  std::ranges::transform(whole, uuids.begin(), [](const Opened* one) { return one->uuid(); });
  return has_mig ? join(uuids, ",") : "";
}

Inventory make_inventory(const Hello& hello, const OpenedGpus& devices, const Cuda& cuda,
                         const std::function<bool(const core::DeviceId&)>& is_known) {
  Inventory inventory;
  std::map<std::uint32_t, std::uint32_t> cuda_ordinals;  // by index
  std::set<std::uint32_t> taken;
  for (std::uint32_t index = 0; index < devices.size(); ++index) {
    const std::optional<Opened>& opened = devices[index];
    Found found = opened ? whole_gpu(hello, *opened, cuda)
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
    return pci_order(found.device.facts.pci_address.value_or(""));
  });
  Inventory instances;
  for (const Found& found : inventory) {
    if (const std::optional<Opened>& opened = devices[found.index];
        opened && found.problem.empty()) {
      add_instances(hello, *opened, found, is_known, instances);
    }
  }
  inventory.insert(inventory.end(), instances.begin(), instances.end());
  drop_namesakes(inventory);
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

}  // namespace gpuadmit::probe
