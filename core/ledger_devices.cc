// Each device's record, condition, samples and status.
#include <algorithm>
#include <utility>

#include "core/base/check.h"
#include "core/ledger.h"

namespace gpuadmit::core {

const Device* Ledger::device(const DeviceId& id) const {
  const auto found = std::ranges::find(devices_, id, &Device::id);
  return found == devices_.end() ? nullptr : found->get();
}

Device& Ledger::at(const DeviceId& id) {
  const auto found = std::ranges::find(devices_, id, &Device::id);
  invariant(found != devices_.end(), "a device has a record before it is used");
  return **found;
}

void Ledger::set_record(const DeviceId& id, std::shared_ptr<const Record> record, Instant now,
                        const std::string& why) {
  if (device(id) == nullptr) {
    devices_.push_back(std::make_unique<Device>());
    devices_.back()->id = id;
  }
  Device& device = at(id);
  if (device.record &&
      device.record->device_health_generation != record->device_health_generation) {
    revoke(device, {EndReason::kDeviceReset, why});
  }
  device.record = record;
  device.account.set_record(std::move(record));
  std::ranges::stable_sort(devices_, {},
                           [](const auto& one) { return one->record->device_ordinal; });
  serve(now);
}

void Ledger::set_condition(const DeviceId& id, Condition condition, Instant now) {
  Device& device = at(id);
  if (device.condition == condition) {
    return;
  }
  device.condition = std::move(condition);
  if (device.condition.health == Health::kFaulted) {
    revoke(device, {EndReason::kDeviceFaulted, device.condition.cause});
  }
  serve(now);
}

void Ledger::revoke(Device& device, const EndCause& ending) {
  while (!device.grants.empty()) {
    finish(device.grants.begin()->first, ending);
  }
}

void Ledger::remove_device(const DeviceId& id) {
  invariant(at(id).grants.empty(), "a device with grants stays");
  std::erase_if(devices_, [&](const auto& device) { return device->id == id; });
}

std::uint64_t Ledger::begin_sample(const DeviceId& id) { return at(id).account.begin_sample(); }

void Ledger::restore(const DeviceId& id, const std::vector<Attribution>& attributions) {
  at(id).account.restore(attributions);
}

void Ledger::apply_sample(const DeviceId& id, Sample sample, Instant now) {
  Device& device = at(id);
  for (const Use& use : device.account.apply(std::move(sample))) {
    listener_.noticed(device, use);
  }
  note_use(device);
  serve(now);
}

void Ledger::note_use(Device& device) {
  std::set<HolderId> overrunning;
  for (const auto& [id, grant] : device.grants) {
    const HolderId holder = holder_of(grant->request, id);
    GrantDevice& part = *std::ranges::find(grant->devices, device.id, &GrantDevice::device);
    part.used_bytes = device.account.measured(holder);
    if (part.used_bytes > part.peak_bytes) {
      part.peak_bytes = part.used_bytes;
      listener_.changed(*grant, Change::kPeak);
    }
    const Bytes over = part.used_bytes > grant->bytes ? device.account.overrun(holder) : 0;
    if (over > 0 && overrunning.insert(holder).second && !device.overrunning.contains(holder)) {
      listener_.noticed(device, overrun_of(*grant, over));
    }
  }
  device.overrunning = std::move(overrunning);
}

Claim Ledger::newcomer() const { return {.holder = {.lease = GrantId{next_grant_}}}; }

DeviceStatus Ledger::status(const Device& device, std::size_t most_uses) const {
  return device.status(newcomer(), most_uses);
}

Bytes Ledger::within_reach(const DeviceStatus& status) const {
  if (status.free_attempts == 0 || status.free_streams == 0) {
    return 0;
  }
  Device& device = **std::ranges::find(devices_, status.uuid, &Device::id);
  return placement_.most_that_passes(device, newcomer(), status.available_bytes);
}

}  // namespace gpuadmit::core
