#include "daemon/probe/nvml_instances.h"

#include <algorithm>
#include <map>
#include <set>
#include <vector>

#include "daemon/probe/kernel_files.h"
#include "daemon/probe/nvml_memory.h"

namespace gpuadmit::probe {
namespace {

constexpr unsigned kMostInstances = 64;
// Of "MIG-" and a UUID. Drivers before 470 have no UUID for an instance, and give a longer path.
constexpr std::size_t kUuidLength = 40;

struct Identity {
  unsigned gpu_instance_id = 0;
  std::string uuid;
  friend auto operator<=>(const Identity&, const Identity&) = default;
};

struct Layout {
  std::vector<std::pair<Identity, nvmlDevice_t>> instances;  // compute instances, in NVML's order
  bool hides_some = false;
};

// Without its id, an instance may share its memory with another, which would be granted twice.
std::optional<Identity> identity_of(const os::Library& nvml, nvmlDevice_t device) {
  TextBuffer text{};
  unsigned id = 0;
  if (GPUADMIT_NVML(nvmlDeviceGetUUID, device, text.data(), kTextLength) != NVML_SUCCESS ||
      GPUADMIT_NVML(nvmlDeviceGetGpuInstanceId, device, &id) != NVML_SUCCESS || is_all_ones(id)) {
    return std::nullopt;
  }
  const std::string_view uuid = text.data();
  const bool is_uuid = uuid.starts_with("MIG-") && uuid.size() == kUuidLength &&
                       uuid.find_first_not_of("0123456789abcdefABCDEF-", 4) == std::string::npos;
  return is_uuid ? std::optional(Identity{id, std::string(uuid)}) : std::nullopt;
}

Layout read_layout(const os::Library& nvml, nvmlDevice_t gpu) {
  unsigned count = 0;
  if (GPUADMIT_NVML(nvmlDeviceGetMaxMigDeviceCount, gpu, &count) != NVML_SUCCESS) {
    return {.hides_some = true};
  }
  Layout layout;
  std::set<Identity> seen;
  for (unsigned index = 0; index < std::min(count, kMostInstances); ++index) {
    nvmlDevice_t device = nullptr;
    const nvmlReturn_t result =
        GPUADMIT_NVML(nvmlDeviceGetMigDeviceHandleByIndex, gpu, index, &device);
    const auto identity = result == NVML_SUCCESS ? identity_of(nvml, device) : std::nullopt;
    if (identity && seen.insert(*identity).second) {
      layout.instances.emplace_back(*identity, device);
    } else if (result != NVML_ERROR_NOT_FOUND && result != NVML_ERROR_INVALID_ARGUMENT) {
      layout.hides_some = true;
    }
  }
  return layout;
}

std::optional<unsigned> sm_count_of(const os::Library& nvml, nvmlDevice_t device) {
  nvmlDeviceAttributes_t about{};
  const bool is_known = GPUADMIT_NVML(nvmlDeviceGetAttributes_v2, device, &about) == NVML_SUCCESS &&
                        !is_all_ones(about.multiprocessorCount);
  return is_known ? std::optional(about.multiprocessorCount) : std::nullopt;
}

void describe_instance(const os::Library& nvml, nvmlDevice_t device, const Opened& gpu,
                       Opened& out) {
  describe_memory(nvml, device, out);
  TextBuffer text{};
  GPUADMIT_NVML(nvmlDeviceGetName, device, text.data(), kTextLength);
  // Classes are matched by name, so an instance must not have that of the whole GPU.
  const std::string name = printable(text.data());
  out.set_name(name.find("MIG") != std::string::npos
                   ? name
                   : std::string(trim(cat(gpu.name(), " MIG ", out.total_bytes() / kMiB, "MiB"))));
  if (const auto count = sm_count_of(nvml, device)) {
    out.set_sm_count(*count);
  }
  if (gpu.has_minor_number()) {
    out.set_access_file(mig_access_file(nvml, gpu.minor_number(), out.gpu_instance_id()));
  }
}

}  // namespace

void describe_instances(const os::Library& nvml, nvmlDevice_t gpu, Opened& opened) {
  const Layout layout = read_layout(nvml, gpu);
  opened.set_hides_instances(layout.hides_some);
  for (const auto& [identity, device] : layout.instances) {
    Opened instance;
    instance.set_uuid(identity.uuid);
    instance.set_gpu_instance_id(identity.gpu_instance_id);
    describe_instance(nvml, device, opened, instance);
    if (identity_of(nvml, device) == identity) {
      *opened.add_instances() = std::move(instance);
    } else {
      opened.set_hides_instances(true);
    }
  }
}

void read_instances(const os::Library& nvml, nvmlDevice_t gpu, const Opened& opened,
                    LastUses& last_uses, Reading& reading) {
  const Layout layout = read_layout(nvml, gpu);
  reading.set_changed(std::ssize(layout.instances) != opened.instances_size() ||
                      layout.hides_some != opened.hides_instances());
  struct Shared {
    std::vector<nvmlDevice_t> devices;
    std::vector<const Identity*> identities;
    const Opened* first = nullptr;
  };
  std::map<unsigned, Shared> by_id;
  for (const auto& [identity, device] : layout.instances) {
    const auto known =
        std::ranges::find_if(opened.instances(), [&wanted = identity](const Opened& one) {
          return one.uuid() == wanted.uuid && one.gpu_instance_id() == wanted.gpu_instance_id;
        });
    if (known == opened.instances().end()) {
      reading.set_changed(true);
      continue;
    }
    Shared& shared = by_id[identity.gpu_instance_id];
    shared.devices.push_back(device);
    shared.identities.push_back(&identity);
    shared.first = shared.first == nullptr ? &*known : shared.first;
  }
  for (const auto& [id, shared] : by_id) {
    Reading& own = *reading.add_instances();
    read_memory(nvml, shared.devices, *shared.first, false, last_uses, own);
    // Two profiles can have one place and one size, and so one UUID.
    if (const auto count = sm_count_of(nvml, shared.devices.front());
        count && shared.first->has_sm_count() && count != shared.first->sm_count()) {
      note_change(own, "its profile");
    }
    for (std::size_t i = 0; i < shared.devices.size(); ++i) {
      own.add_uuids(shared.identities[i]->uuid);
      if (identity_of(nvml, shared.devices[i]) != *shared.identities[i]) {
        note_change(own, "the MIG layout");
      }
    }
    reading.set_changed(reading.changed() || own.changed());
    if (own.failure().fault()) {
      *reading.mutable_failure() = own.failure();
    }
  }
}

}  // namespace gpuadmit::probe
