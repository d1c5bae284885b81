// Which GPUs there are, and when each gets a new record.
#include <algorithm>
#include <limits>

#include "core/base/check.h"
#include "daemon/coordinator/fleet.h"

namespace gpuadmit::daemon {
namespace {

// Asking CUDA again costs a second of CPU on a real host, so one that stays broken is given up.
constexpr int kMostRetriesForSources = 8;

// All that can truly be said of a GPU that cannot be granted on.
core::Record bare_record(const core::DiscoveredDevice& device) {
  return {.model_name = device.model_name,
          .uuid = device.uuid,
          .physical_total_bytes = device.nvml_total_bytes,
          .facts = device.facts,
          .worker_count = device.worker_count};
}

}  // namespace

std::string Fleet::title(const Slot& slot) {
  return slot.record ? cat("GPU ", slot.record->device_ordinal) : slot.id;
}

// A lost GPU may be unable to tell its UUID, so its PCI address and NVML's index stand in.
Fleet::Slot& Fleet::identify(const probe::Found& found, const std::vector<Slot*>& taken) {
  const auto first = [&](auto matches) {
    return std::ranges::find_if(slots_, [&](Slot& slot) {
      return std::ranges::find(taken, &slot) == taken.end() && matches(slot);
    });
  };
  const core::DeviceId& id = found.id;
  auto slot = slots_.end();
  if (!found.problem.empty() && !found.device.uuid) {
    const auto& address = found.device.facts.pci_address;
    slot = first([&](const Slot& one) {
      return !one.retired && (address && one.record ? one.record->facts.pci_address == address
                                                    : one.nvml_index == found.index);
    });
  }
  if (slot == slots_.end()) {
    slot = std::ranges::find(slots_, id, &Slot::id);
  }
  if (slot != slots_.end()) {
    return *slot;
  }
  const std::int64_t key = slots_.empty() ? 0 : slots_.back().key + 1;
  Slot& fresh = slots_.emplace_back(Slot{{.key = key, .id = id}});
  fresh.health.generation = std::max<std::uint64_t>(1, generations_.devices[id]);
  return fresh;
}

void Fleet::draft_record(Slot& slot, const probe::Found& found) {
  if (found.problem.empty()) {
    const auto record = settings_.record_for(slot.id, found.device);
    if (record) {
      slot.draft = *record;
    } else if (serving_) {
      log_error(record.error().message);
      slot.draft = core::uninstalled(bare_record(found.device), record.error().message, false);
    } else {
      reason_to_stop_ = record.error();
      slot.draft = bare_record(found.device);
    }
  } else if (found.fault || (!slot.record && !slot.draft)) {
    slot.draft = core::uninstalled(slot.record ? *slot.record : bare_record(found.device),
                                   found.problem, true);
    slot.draft->facts.free_bytes.reset();
  }
  if (slot.draft) {
    slot.draft->device_ordinal = found.device.ordinal;
  }
}

void Fleet::found(const probe::Inventory& inventory) {
  if (!driver_problem_.empty() && !inventory.empty()) {
    log_info("the driver answers again");
  }
  driver_problem_ = inventory.empty() ? "the driver shows no GPU" : "";
  looked_ = true;
  // Those that can tell who they are go first, so that an index names only what is left.
  probe::Inventory ordered = inventory;
  std::stable_partition(ordered.begin(), ordered.end(),
                        [](const probe::Found& one) { return one.problem.empty(); });
  std::vector<Slot*> listed;
  bool may_improve = false;
  for (const probe::Found& one : ordered) {
    Slot& slot = identify(one, listed);
    listed.push_back(&slot);
    draft_record(slot, one);
    if (std::exchange(slot.retired, false) && slot.record) {
      ledger_.set_record(slot.id, slot.record, now());
      records_changed_ = true;
    }
    slot.has_left = false;
    slot.nvml_index = one.index;
    slot.open = one.problem.empty();
    slot.held_open = slot.held_open && slot.open;
    slot.problem = one.problem;
    slot.failure.clear();
    slot.asked_at.reset();
    if (!slot.open) {
      slot.sampled_at.reset();
      supervisor_.look_again();
    }
    if (one.fault) {
      slot.health.observe_driver_error(one.problem);
    }
    may_improve = may_improve || (slot.open && one.device.missing_may_return);
  }
  const bool is_full = !inventory.empty() && ordered.back().problem.empty();
  const bool may_retire = is_full && !std::exchange(has_had_full_inventory_, true);
  for (Slot& slot : slots_) {
    if (std::ranges::find(listed, &slot) == listed.end()) {
      miss(slot, may_retire);
    }
  }
  leave_gaps(listed);
  looked_round_ = want_all_samples();
  for (Slot& slot : slots_) {
    refresh(slot);
  }
  retries_for_sources_ = may_improve ? retries_for_sources_ + 1 : 0;
  if (may_improve && retries_for_sources_ <= kMostRetriesForSources) {
    supervisor_.look_again();
  }
}

// CUDA numbers the GPUs as if a lost or hung one had never been there. That one keeps its place in
// PCI order here, as in nvidia-smi, so that every ordinal is still true when it is back.
void Fleet::leave_gaps(const std::vector<Slot*>& listed) {
  std::vector<Slot*> known;
  for (Slot& slot : slots_) {
    const bool is_listed = std::ranges::find(listed, &slot) != listed.end();
    if (!slot.retired && (slot.draft || slot.record) && (is_listed || slot.health.fault)) {
      known.push_back(&slot);
    }
  }
  if (std::ranges::all_of(known, &Slot::open)) {
    return;
  }
  std::ranges::stable_sort(known, {}, [](const Slot* slot) {
    const core::DeviceFacts& facts = slot->draft ? slot->draft->facts : slot->record->facts;
    const std::string address = facts.pci_address.value_or("");
    return std::tuple(address.empty(), facts.mig_mode.value_or(false), address.size(), address);
  });
  for (std::uint32_t rank = 0; rank < known.size(); ++rank) {
    if (auto& draft = known[rank]->draft) {
      draft->device_ordinal = rank;
    }
  }
}

// A GPU that the driver no longer lists. It stays on show while anything may hang on it.
void Fleet::miss(Slot& slot, bool may_retire) {
  slot.open = slot.held_open = false;
  slot.asked_at.reset();
  slot.sampled_at.reset();
  slot.failure.clear();
  slot.problem = "the driver does not list it";
  const bool was_a_placeholder = slot.record && !slot.record->uuid && !slot.record->installed();
  const bool may_be_lost = slot.health.fault && slot.health.incarnation.boot_id == daemon_.boot_id;
  slot.has_left = slot.has_left || was_a_placeholder || (may_retire && !may_be_lost);
  retire_if_idle(slot);
}

void Fleet::retire_if_idle(Slot& slot) {
  const core::Device* device = slot.has_left ? ledger_.device(slot.id) : nullptr;
  if (device != nullptr && device->grants.empty()) {
    slot.retired = records_changed_ = true;
    ledger_.remove_device(slot.id);
  }
}

bool Fleet::is_current(const Slot& slot) const {
  return slot.record && slot.record->backend_health_generation == daemon_.backend_generation;
}

// The ordinals of frozen records cannot move, so a GPU that comes late takes one that is free.
std::uint32_t Fleet::free_ordinal(const Slot& slot, std::uint32_t wanted) const {
  const auto is_taken = [&](std::uint32_t ordinal) {
    return std::ranges::any_of(slots_, [&](const Slot& other) {
      return &other != &slot && !other.retired && is_current(other) &&
             other.record->device_ordinal == ordinal;
    });
  };
  if (is_taken(wanted)) {
    wanted = is_current(slot) ? slot.record->device_ordinal : 0;
  }
  while (is_taken(wanted)) {
    ++wanted;
  }
  return wanted;
}

void Fleet::freeze_if_due(Slot& slot) {
  if (!slot.draft) {
    return;
  }
  const bool was_reset =
      slot.record && slot.record->device_health_generation != slot.health.generation;
  // The first reading brings the free figure, and perhaps a new generation.
  const bool awaits_reading = slot.open && slot.answered_round < looked_round_;
  const bool is_better = is_current(slot) && slot.open &&
                         slot.record->memory_manager_installation.retry_can_help &&
                         slot.draft->memory_manager_installation.status <
                             slot.record->memory_manager_installation.status;
  if (!was_reset && (awaits_reading || (is_current(slot) && !is_better))) {
    return;
  }
  core::Record record = *slot.draft;
  record.device_ordinal = free_ordinal(slot, record.device_ordinal);
  record.device_health_generation = slot.health.generation;
  record.backend_health_generation = daemon_.backend_generation;
  slot.record = std::make_shared<const core::Record>(record);
  store_.put_durably(store::row_of(++last_record_, slot.id, record));
  save(slot);
  save_generations();
  records_changed_ = true;
  if (was_reset) {
    journal_.note(
        v1::Event::GENERATION, LogLevel::kInfo, slot.id,
        cat(title(slot), " has generation ", slot.health.generation, ": ", slot.reset_sign));
  }
  const std::string& cause = record.memory_manager_installation.cause;
  log(cause.empty() ? LogLevel::kInfo : LogLevel::kWarning,
      cat(title(slot), ", ", record.model_name.value_or("unnamed"), ", ", slot.id, ": ",
          format_size(record.resource_profile.grantable_bytes), " grantable",
          cause.empty() ? "" : "; ", cause));
  ledger_.set_record(slot.id, slot.record, now(), slot.reset_sign);
}

std::vector<Fleet::Slot*> Fleet::slots() {
  std::vector<Slot*> present;
  for (Slot& slot : slots_) {
    if (slot.record && !slot.retired) {
      present.push_back(&slot);
    }
  }
  return present;
}

std::vector<core::DeviceName> Fleet::names() const {
  std::vector<core::DeviceName> all;
  for (const Slot& slot : slots_) {
    if (!slot.record || slot.retired) {
      continue;
    }
    all.push_back(core::name_of(slot.id, slot.record->device_ordinal, slot.record->facts));
    // A record from an earlier run gives way where a GPU that is here has its ordinal now.
    if (!is_current(slot) && free_ordinal(slot, all.back().ordinal) != all.back().ordinal) {
      all.back().ordinal = std::numeric_limits<std::uint32_t>::max();
    }
  }
  return all;
}

Result<Fleet::Slot*> Fleet::select(std::string_view device) {
  const auto index = core::select_device(device, names());
  if (!index) {
    return prefixed("device", index.error());
  }
  return slots().at(*index);
}

std::vector<std::string> Fleet::warnings() const { return settings_.unmatched(names()); }

}  // namespace gpuadmit::daemon
