#include "daemon/coordinator/device_registry.h"

#include <algorithm>
#include <limits>

#include "core/base/check.h"

namespace gpuadmit::daemon {
namespace {

// An old energy figure can only miss a reset, never invent one, so it is stored seldom.
constexpr Duration kEnergySaveInterval = std::chrono::minutes(1);

// The record of a GPU that cannot be granted on has only what the driver said of it.
core::Record bare_record(const core::DiscoveredDevice& device) {
  return {.model_name = device.model_name,
          .uuid = device.uuid,
          .physical_total_bytes = device.nvml_total_bytes,
          .facts = device.facts,
          .worker_count = device.worker_count};
}

}  // namespace

void Gpu::close(const std::string& why) {
  open = held_open = awaits_first_reading = false;
  asked_at.reset();
  if (!why.empty()) {
    problem = why;
    sampled_at.reset();
  }
}

void DeviceRegistry::restore(const store::State& stored, store::DaemonState daemon) {
  generations_ = stored.generations;
  last_record_ = stored.last_record;
  for (const store::DeviceState& device : stored.devices) {
    gpus_.emplace_back(Gpu{device}).saved = device;
    if (!device.retired) {
      ledger_.set_record(device.id, device.record);
    }
  }
  set_daemon_state(std::move(daemon));
  save_generations();
}

void DeviceRegistry::set_daemon_state(store::DaemonState daemon) {
  daemon_ = std::move(daemon);
  store_.put(store::row_of(daemon_), store::Urgency::kDurable);
}

// A lost GPU may be unable to tell its UUID, so its PCI address and NVML's index stand in.
Gpu& DeviceRegistry::identify(const probe::Found& found, const std::vector<Gpu*>& taken) {
  const auto first = [&](auto matches) {
    return std::ranges::find_if(gpus_, [&](Gpu& gpu) {
      return std::ranges::find(taken, &gpu) == taken.end() && matches(gpu);
    });
  };
  const core::DeviceId& id = found.id;
  auto gpu = gpus_.end();
  if (!found.problem.empty() && !found.device.uuid) {
    const auto& address = found.device.facts.pci_address;
    gpu = first([&](const Gpu& one) {
      return !one.retired && (address && one.record ? one.record->facts.pci_address == address
                                                    : one.nvml_index == found.index);
    });
  }
  if (gpu == gpus_.end()) {
    gpu = std::ranges::find(gpus_, id, &Gpu::id);
  }
  if (gpu != gpus_.end()) {
    return *gpu;
  }
  const std::int64_t key = gpus_.empty() ? 0 : gpus_.back().key + 1;
  Gpu& fresh = gpus_.emplace_back(Gpu{{.key = key, .id = id}});
  fresh.health.generation = std::max<std::uint64_t>(1, generations_.devices[id]);
  return fresh;
}

void DeviceRegistry::draft_record(Gpu& gpu, const probe::Found& found) {
  if (found.problem.empty()) {
    const auto record = settings_.read()->record_for(gpu.id, found.device);
    if (record) {
      gpu.draft = *record;
    } else if (serving) {
      log_error(record.error().message);
      gpu.draft = core::uninstalled(bare_record(found.device), record.error().message, false);
    } else {
      reason_not_to_start = record.error();
      gpu.draft = bare_record(found.device);
    }
  } else if (found.fault || (!gpu.record && !gpu.draft)) {
    gpu.draft = core::uninstalled(gpu.record ? *gpu.record : bare_record(found.device),
                                  found.problem, true);
    gpu.draft->facts.free_bytes.reset();
  }
  if (gpu.draft) {
    gpu.draft->device_ordinal = found.device.ordinal;
  }
}

void DeviceRegistry::update(const probe::Inventory& inventory) {
  // GPUs that gave a UUID are matched first, so that an index cannot claim one of them by mistake.
  probe::Inventory ordered = inventory;
  std::stable_partition(ordered.begin(), ordered.end(),
                        [](const probe::Found& one) { return one.problem.empty(); });
  std::vector<Gpu*> listed;
  for (const probe::Found& one : ordered) {
    Gpu& gpu = identify(one, listed);
    listed.push_back(&gpu);
    draft_record(gpu, one);
    if (std::exchange(gpu.retired, false) && gpu.record) {
      ledger_.set_record(gpu.id, gpu.record);
      records_changed_ = true;
    }
    gpu.has_left = false;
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
  const bool is_full = !inventory.empty() && ordered.back().problem.empty();
  const bool may_retire = is_full && !std::exchange(has_had_full_inventory_, true);
  for (Gpu& gpu : gpus_) {
    if (std::ranges::find(listed, &gpu) == listed.end()) {
      note_unlisted(gpu, may_retire);
    }
  }
  keep_ordinals_of_lost(listed);
}

// CUDA numbers the GPUs as if a lost or hung one had never been there. That one keeps its place in
// PCI order here, as in nvidia-smi, so that every ordinal is still true when it is back.
void DeviceRegistry::keep_ordinals_of_lost(const std::vector<Gpu*>& listed) {
  std::vector<Gpu*> known;
  for (Gpu& gpu : gpus_) {
    const bool is_listed = std::ranges::find(listed, &gpu) != listed.end();
    if (!gpu.retired && (gpu.draft || gpu.record) && (is_listed || gpu.health.fault)) {
      known.push_back(&gpu);
    }
  }
  if (std::ranges::all_of(known, &Gpu::open)) {
    return;
  }
  std::ranges::stable_sort(known, {}, [](const Gpu* gpu) {
    const core::DeviceFacts& facts = gpu->draft ? gpu->draft->facts : gpu->record->facts;
    const std::string address = facts.pci_address.value_or("");
    return std::tuple(address.empty(), facts.mig_mode.value_or(false), address.size(), address);
  });
  for (std::uint32_t rank = 0; rank < known.size(); ++rank) {
    if (auto& draft = known[rank]->draft) {
      draft->device_ordinal = rank;
    }
  }
}

// A GPU that the driver no longer lists stays in the status while it has a grant or may be lost.
void DeviceRegistry::note_unlisted(Gpu& gpu, bool may_retire) {
  gpu.close("the driver does not list it");
  gpu.failure.clear();
  const bool was_a_placeholder = gpu.record && !gpu.record->uuid && !gpu.record->installed();
  const bool may_be_lost = gpu.health.fault && gpu.health.incarnation.boot_id == daemon_.boot_id;
  gpu.has_left = gpu.has_left || was_a_placeholder || (may_retire && !may_be_lost);
  retire_if_idle(gpu);
}

void DeviceRegistry::retire_if_idle(Gpu& gpu) {
  const core::Device* device = gpu.has_left ? ledger_.device(gpu.id) : nullptr;
  if (device != nullptr && device->holders.empty()) {
    gpu.retired = records_changed_ = true;
    ledger_.remove_device(gpu.id);
  }
}

bool DeviceRegistry::has_current_record(const Gpu& gpu) const {
  return gpu.record && gpu.record->backend_health_generation == daemon_.backend_generation;
}

// The ordinals of frozen records cannot move, so a GPU that comes late takes one that is free.
std::uint32_t DeviceRegistry::free_ordinal(const Gpu& gpu, std::uint32_t wanted) const {
  const auto is_taken = [&](std::uint32_t ordinal) {
    return std::ranges::any_of(gpus_, [&](const Gpu& other) {
      return &other != &gpu && !other.retired && has_current_record(other) &&
             other.record->device_ordinal == ordinal;
    });
  };
  if (is_taken(wanted)) {
    wanted = has_current_record(gpu) ? gpu.record->device_ordinal : 0;
  }
  while (is_taken(wanted)) {
    ++wanted;
  }
  return wanted;
}

// A generation that was shown before it was stored could go backwards at a restart.
bool DeviceRegistry::store_record(Gpu& gpu, const core::Record& record) {
  store::DeviceState next = gpu;
  next.record = std::make_shared<const core::Record>(record);
  const std::vector rows{store::row_of(last_record_ + 1, gpu.id, record), store::row_of(next)};
  save_generations();
  if (!serving) {
    for (const store::Row& row : rows) {
      store_.put(row, store::Urgency::kDurable);
    }
  } else if (!writer_.commit(rows, store::Urgency::kDurable)) {
    return false;
  }
  ++last_record_;
  gpu.record = next.record;
  gpu.saved = std::move(next);
  return true;
}

void DeviceRegistry::freeze_if_due(Gpu& gpu) {
  if (!gpu.draft) {
    return;
  }
  const bool was_reset =
      gpu.record && gpu.record->device_health_generation != gpu.health.generation;
  const bool is_better = has_current_record(gpu) && gpu.open &&
                         gpu.record->memory_manager_installation.retry_can_help &&
                         gpu.draft->memory_manager_installation.status <
                             gpu.record->memory_manager_installation.status;
  // The first reading is waited for, as it brings the free figure and perhaps a new generation.
  if (!was_reset && (gpu.awaits_first_reading || (has_current_record(gpu) && !is_better))) {
    return;
  }
  core::Record record = *gpu.draft;
  record.device_ordinal = free_ordinal(gpu, record.device_ordinal);
  record.device_health_generation = gpu.health.generation;
  record.backend_health_generation = daemon_.backend_generation;
  gpu.record_unstored = !store_record(gpu, record);
  if (gpu.record_unstored) {
    // The reset has destroyed the holders' memory, whether or not its generation can be shown.
    if (was_reset) {
      ledger_.revoke(gpu.id, {EndReason::kDeviceReset, gpu.reset_sign});
    }
    return;
  }
  records_changed_ = true;
  if (was_reset) {
    events_.note(v1::Event::GENERATION, LogLevel::kInfo, gpu.id,
                 cat(gpu.title(), " has generation ", gpu.health.generation, ": ", gpu.reset_sign));
  }
  const std::string& cause = record.memory_manager_installation.cause;
  log(cause.empty() ? LogLevel::kInfo : LogLevel::kWarning,
      cat(gpu.title(), ", ", record.model_name.value_or("unnamed"), ", ", gpu.id, ": ",
          format_size(record.resource_profile.grantable_bytes), " grantable",
          cause.empty() ? "" : "; ", cause));
  ledger_.set_record(gpu.id, gpu.record, gpu.reset_sign);
}

void DeviceRegistry::save(Gpu& gpu) {
  if (!gpu.record) {
    return;
  }
  store::DeviceState& saved = gpu.saved;
  const auto saved_energy =
      std::exchange(saved.health.energy_millijoules, gpu.health.energy_millijoules);
  const bool matters = saved.health != gpu.health || saved.retired != gpu.retired ||
                       saved.nvml_index != gpu.nvml_index;
  const bool energy_fell = gpu.health.energy_millijoules < saved_energy;
  if (matters || energy_fell || now() - gpu.saved_at > kEnergySaveInterval) {
    store_.put(store::row_of(gpu), matters       ? store::Urgency::kDurable
                                   : energy_fell ? store::Urgency::kSoon
                                                 : store::Urgency::kLater);
    saved = static_cast<const store::DeviceState&>(gpu);
    gpu.saved_at = now();
  }
}

void DeviceRegistry::save_generations() {
  generations_.backend = daemon_.backend_generation;
  for (const Gpu& gpu : gpus_) {
    generations_.devices[gpu.id] = gpu.health.generation;
  }
  store_.put(generations_);
}

void DeviceRegistry::save_attributions() {
  for (const auto& device : ledger_.devices()) {
    Gpu& gpu = *std::ranges::find(gpus_, device->id, &Gpu::id);
    const std::uint64_t revision = device->account.processes().revision();
    if (std::exchange(gpu.saved_revision, revision) != revision) {
      store_.put(store::row_of(gpu.key, device->account.processes().attributions()));
    }
  }
}

void DeviceRegistry::publish() {
  if (std::exchange(records_changed_, false)) {
    PublishedRecords published{names()};
    for (const Gpu* gpu : present()) {
      published.records.push_back(gpu->record);
    }
    board_.swap(std::move(published));
  }
}

std::vector<Gpu*> DeviceRegistry::present() {
  std::vector<Gpu*> found;
  for (Gpu& gpu : gpus_) {
    if (gpu.record && !gpu.retired) {
      found.push_back(&gpu);
    }
  }
  return found;
}

std::vector<core::DeviceName> DeviceRegistry::names() const {
  std::vector<core::DeviceName> found;
  for (const Gpu& gpu : gpus_) {
    if (!gpu.record || gpu.retired) {
      continue;
    }
    found.push_back(core::name_of(gpu.id, gpu.record->device_ordinal, gpu.record->facts));
    // The ordinal in a record from an earlier run may belong to another GPU now, and selects that.
    if (!has_current_record(gpu) &&
        free_ordinal(gpu, found.back().ordinal) != found.back().ordinal) {
      found.back().ordinal = std::numeric_limits<std::uint32_t>::max();
    }
  }
  return found;
}

Result<Gpu*> DeviceRegistry::select(std::string_view device) {
  const auto index = core::select_device(device, names());
  if (!index) {
    return prefixed("device", index.error());
  }
  return present().at(*index);
}

}  // namespace gpuadmit::daemon
