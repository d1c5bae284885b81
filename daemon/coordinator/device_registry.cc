#include "daemon/coordinator/device_registry.h"

#include <algorithm>
#include <limits>

#include "core/base/check.h"
#include "daemon/coordinator/ordinals.h"

namespace gpuadmit::daemon {
namespace {

// An old energy figure can only miss a reset, never invent one, so it is stored seldom.
constexpr Duration kEnergySaveInterval = std::chrono::minutes(1);

}  // namespace

void DeviceRegistry::restore(const store::State& stored, store::DaemonState daemon) {
  generations_ = stored.generations;
  last_record_ = stored.last_record;
  for (const store::DeviceState& device : stored.devices) {
    Gpu& gpu = gpus_.emplace_back(Gpu{device});
    by_id_[gpu.id] = &gpu;
    gpu.saved = device;
    if (!gpu.retired) {
      give_to_ledger(gpu);
    }
  }
  for (Gpu& gpu : gpus_) {
    find_parent(gpu);
    if (const auto whose = stored.attributions.find(gpu.key); whose != stored.attributions.end()) {
      gpu.saved_use_without_holders = whose->second.use_without_holders;
    }
  }
  set_daemon_state(std::move(daemon));
  save_generations();
}

void DeviceRegistry::set_daemon_state(store::DaemonState daemon) {
  daemon_ = std::move(daemon);
  store_.put(store::row_of(daemon_), store::Urgency::kDurable);
}

Gpu& DeviceRegistry::enter(const core::DeviceId& id) {
  Gpu* gpu = find(id);
  if (gpu == nullptr) {
    const std::int64_t key = gpus_.empty() ? 0 : gpus_.back().key + 1;
    gpu = by_id_[id] = &gpus_.emplace_back(Gpu{{.key = key, .id = id}});
    gpu->health.generation = std::max<std::uint64_t>(1, generations_.devices[id]);
  }
  if (std::exchange(gpu->retired, false) && gpu->record) {
    give_to_ledger(*gpu);
    records_changed_ = true;
  }
  gpu->has_left = false;
  return *gpu;
}

void DeviceRegistry::find_parent(Gpu& gpu) {
  const auto& instance = gpu.draft || gpu.record ? gpu.facts().mig_instance : std::nullopt;
  gpu.parent = instance ? find(instance->parent) : nullptr;
}

void DeviceRegistry::retire_if_idle(Gpu& gpu) {
  const core::Device* device = gpu.has_left ? ledger_.device(gpu.id) : nullptr;
  if (device != nullptr && device->holders.empty()) {
    gpu.retired = records_changed_ = true;
    ledger_.remove_device(gpu.id);
  }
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
  const bool has_new_mode = has_current_record(gpu) && gpu.open &&
                            gpu.draft->facts.compute_mode != gpu.record->facts.compute_mode;
  // The first reading is waited for, as it brings the free figure and perhaps a new generation.
  if (!was_reset &&
      (gpu.awaits_first_reading || (has_current_record(gpu) && !is_better && !has_new_mode))) {
    return;
  }
  core::Record record = *gpu.draft;
  if (has_current_record(gpu) && (gpu.parent != nullptr || has_new_mode)) {
    record.device_ordinal = gpu.record->device_ordinal;
  }
  record.device_ordinal =
      free_ordinal(gpus_, daemon_.backend_generation, gpu, record.device_ordinal);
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
  log(cause.empty() || record.facts.mig_mode.value_or(false) ? LogLevel::kInfo : LogLevel::kWarning,
      cat(gpu.title(), ", ", record.model_name.value_or("unnamed"), ", ", gpu.id, ": ",
          format_size(record.resource_profile.grantable_bytes), " grantable",
          cause.empty() ? "" : "; ", cause));
  if (const std::string warning = core::class_warning(record); !warning.empty()) {
    log_warning(warning);
  }
  give_to_ledger(gpu);
}

void DeviceRegistry::give_to_ledger(const Gpu& gpu) {
  ledger_.set_record(gpu.id, gpu.record, gpu.reset_sign);
  give_users_to_ledger(gpu);
}

void DeviceRegistry::give_users_to_ledger(const Gpu& gpu) {
  ledger_.set_users(gpu.id, settings_.read()->users_of(gpu.id, *gpu.record));
}

void DeviceRegistry::apply_users() {
  for (const Gpu* gpu : present()) {
    give_users_to_ledger(*gpu);
  }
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
  const bool energy_is_due =
      gpu.health.energy_millijoules && now() - gpu.saved_at > kEnergySaveInterval;
  if (matters || energy_fell || energy_is_due) {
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
    Gpu& gpu = *find(device->id);
    const core::Account& account = device->account;
    const std::uint64_t revision = account.processes().revision();
    // Without holders, the next sample gives this figure anew.
    const Bytes use =
        device->holders.empty() ? gpu.saved_use_without_holders : account.free().without_holders();
    if (gpu.saved_revision != revision || gpu.saved_use_without_holders != use) {
      gpu.saved_revision = revision;
      gpu.saved_use_without_holders = use;
      store_.put(store::row_of(gpu.key, {account.processes().attributions(), use}));
    }
  }
}

Gpu* DeviceRegistry::find(const core::DeviceId& id) {
  const auto found = by_id_.find(id);
  return found == by_id_.end() ? nullptr : found->second;
}

std::vector<Gpu*> DeviceRegistry::with_instances(Gpu& gpu) {
  std::vector<Gpu*> found = {&gpu};
  if (gpu.parent != nullptr) {
    return found;
  }
  for (Gpu& other : gpus_) {
    if (other.parent == &gpu && !other.retired) {
      found.push_back(&other);
    }
  }
  return found;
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
    found.back().model = gpu.record->model_name.value_or("");
    // The ordinal in a record from an earlier run may belong to another GPU now, and selects that.
    if (!has_current_record(gpu) && free_ordinal(gpus_, daemon_.backend_generation, gpu,
                                                 found.back().ordinal) != found.back().ordinal) {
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
