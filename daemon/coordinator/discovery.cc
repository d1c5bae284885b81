#include "daemon/coordinator/discovery.h"

#include <algorithm>

#include "daemon/coordinator/ordinals.h"

namespace gpuadmit::daemon {
namespace {

const char* const kMadeAnew = "the MIG instance was made anew";

bool differ(const auto& a, const auto& b) { return a && b && a != b; }

// The record of a GPU that cannot be granted on has only what the driver said of it.
core::Record bare_record(const core::DiscoveredDevice& device) {
  return {.model_name = device.model_name,
          .uuid = device.uuid,
          .physical_total_bytes = device.nvml_total_bytes,
          .facts = device.facts,
          .worker_count = device.worker_count};
}

}  // namespace

// A lost GPU may be unable to tell its UUID, so its PCI address and NVML's index stand in.
core::DeviceId Discovery::identify(const probe::Found& found, const std::vector<Gpu*>& taken) {
  if (found.problem.empty() || found.device.uuid) {
    return found.id;
  }
  const auto& address = found.device.facts.pci_address;
  const auto same = std::ranges::find_if(registry_.all(), [&](const Gpu& one) {
    return std::ranges::count(taken, &one) == 0 && !one.retired && one.parent == nullptr &&
           (address && one.record ? one.record->facts.pci_address == address
                                  : one.nvml_index == found.index);
  });
  return same == registry_.all().end() ? found.id : same->id;
}

void Discovery::draft_record(Gpu& gpu, const probe::Found& found) {
  core::DiscoveredDevice device = found.device;
  if (device.facts.mig_instance && gpu.record &&
      (differ(device.nvml_total_bytes, gpu.record->physical_total_bytes) ||
       differ(device.facts.sm_count, gpu.record->facts.sm_count))) {
    gpu.health.declared_reset = kMadeAnew;
  }
  // One that was in MIG mode is taken to be so until NVML or CUDA says otherwise.
  if (!device.facts.mig_mode && !device.cuda_total_bytes) {
    device.facts.mig_mode = gpu.health.incarnation.mig_mode;
  }
  if (found.problem.empty()) {
    gpu.discovered = device;
    const auto record = settings_.read()->record_for(gpu.id, device);
    if (record) {
      gpu.draft = *record;
    } else if (registry_.serving) {
      log_error(record.error().message);
      gpu.draft = core::uninstalled(bare_record(device), record.error().message, false);
    } else {
      registry_.reason_not_to_start = record.error();
      gpu.draft = bare_record(device);
    }
  } else if (found.fault || (!gpu.record && !gpu.draft)) {
    gpu.draft =
        core::uninstalled(gpu.record ? *gpu.record : bare_record(device), found.problem, true);
    gpu.draft->facts.free_bytes.reset();
  }
  if (gpu.draft) {
    gpu.draft->device_ordinal = device.ordinal;
  }
}

void Discovery::update(const probe::Inventory& inventory) {
  // GPUs that gave a UUID are matched first, so that an index cannot claim one of them by mistake.
  probe::Inventory ordered = inventory;
  std::stable_partition(ordered.begin(), ordered.end(),
                        [](const probe::Found& one) { return one.problem.empty(); });
  std::vector<Gpu*> listed;
  for (const probe::Found& one : ordered) {
    Gpu& gpu = registry_.enter(identify(one, listed));
    listed.push_back(&gpu);
    draft_record(gpu, one);
    gpu.nvml_index = one.index;
    if (!one.problem.empty()) {
      gpu.close(one.problem);
    }
    gpu.open = gpu.awaits_first_reading = one.problem.empty();
    gpu.problem = one.problem;
    gpu.failure.clear();
    gpu.asked_at.reset();
    if (one.fault) {
      gpu.health.observe_driver_error(one.problem);
    }
  }
  for (Gpu* gpu : listed) {
    registry_.find_parent(*gpu);
    if (gpu->parent != nullptr && !gpu->parent->open) {
      gpu->close(gpu->parent->problem);
    }
  }
  // Only a run's first list of readable GPUs shows that one was taken out of the host. One that
  // vanishes later may come back.
  const bool is_full = !inventory.empty() && ordered.back().problem.empty();
  const bool may_retire = is_full && !std::exchange(has_had_full_inventory_, true);
  for (Gpu& gpu : registry_.all()) {
    if (std::ranges::find(listed, &gpu) != listed.end()) {
      continue;
    }
    const auto shows_it_gone = [&](const probe::Found& one) {
      return one.id == gpu.parent->id && one.shows_all_instances && one.problem.empty();
    };
    if (gpu.parent != nullptr && std::ranges::any_of(inventory, shows_it_gone)) {
      note_destroyed(gpu);
    }
    note_unlisted(gpu, may_retire);
  }
  for (Gpu* gpu : listed) {
    if (gpu->parent != nullptr) {
      close_if_taken(*gpu);
    }
  }
  keep_ordinals_of_lost(registry_.all(), listed);
}

// Its UUID comes from its place in the GPU, and so may come back.
void Discovery::note_destroyed(Gpu& instance) {
  instance.has_left = true;
  instance.health.declared_reset = kMadeAnew;
  if (ledger_.device(instance.id) != nullptr) {
    events_.note(v1::Event::HEALTH, LogLevel::kInfo, instance.id,
                 cat(instance.title(), ", ", instance.id, ", was destroyed"));
    ledger_.revoke(instance.id, {EndReason::kDeviceReset, "the MIG instance was destroyed"});
  }
}

// A GPU that the driver no longer lists stays in the status while it has a grant or may be lost.
void Discovery::note_unlisted(Gpu& gpu, bool may_retire) {
  const Gpu& whole = gpu.parent == nullptr ? gpu : *gpu.parent;
  const bool is_unread = &whole != &gpu && !whole.problem.empty();
  gpu.close(is_unread ? whole.problem : "the driver does not list it");
  gpu.failure.clear();
  const bool was_a_placeholder = gpu.record && !gpu.record->uuid && !gpu.record->installed();
  const bool may_be_lost =
      whole.health.fault && whole.health.incarnation.boot_id == registry_.daemon_state().boot_id;
  gpu.has_left = gpu.has_left || was_a_placeholder || (may_retire && !may_be_lost);
  registry_.retire_if_idle(gpu);
}

// A GPU instance has a second name where the driver hides the compute instance that it went by. Its
// memory must not be granted under both.
void Discovery::close_if_taken(Gpu& instance) {
  for (const Gpu* other : registry_.with_instances(*instance.parent)) {
    const core::Device* device = ledger_.device(other->id);
    if (!other->open && other->facts().mig_instance == instance.facts().mig_instance &&
        other != &instance && device != nullptr && !device->holders.empty()) {
      instance.close(cat("it may share its memory with ", other->title(), ", which has grants"));
    }
  }
}

}  // namespace gpuadmit::daemon
