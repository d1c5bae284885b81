#include "core/schedule/forecast.h"

namespace gpuadmit::core {

Forecast::Forecast(const Snapshot& snapshot) : snapshot_(&snapshot) {
  parts_.reserve(snapshot.devices.size());
  for (const auto& device : snapshot.devices) {
    parts_.push_back(
        {device.get(), AccountForecast(device->account), {device->attempts, device->streams}});
    for (const Freeing& freeing : snapshot.grants.yielding().freeing()) {
      if (freeing.device == device->id) {
        parts_.back().account.expect_freed(freeing.process, freeing.overrun);
      }
    }
  }
}

Quota* Forecast::quota_to_change(std::uint32_t uid) {
  const Quota* present = snapshot_->quota(uid);
  return present == nullptr ? nullptr : &quotas_.try_emplace(uid, *present).first->second;
}

Bytes Forecast::kept(const Grant& grant) const {
  const auto found = kept_.find(&grant);
  return found == kept_.end() ? grant.bytes : found->second;
}

bool Forecast::changes(const Grant& grant) const {
  return kept(grant) != grant.bytes || growing_.contains(&grant);
}

void Forecast::set_kept(const Grant& grant, Bytes bytes) {
  const Bytes before = std::exchange(kept_.try_emplace(&grant, grant.bytes).first->second, bytes);
  const bool ends_or_returns = (before == 0) != (bytes == 0);
  const Share share{grant.holder(), std::max(before, bytes) - std::min(before, bytes),
                    ends_or_returns ? grant.request.processes : 0};
  const Slots slots = ends_or_returns ? Slots{1, grant.request.streams} : Slots{};
  Quota* quota = quota_to_change(grant.request.owner.uid);
  for (const GrantDevice& own : grant.devices) {
    Part& part = *std::ranges::find_if(
        parts_, [&](const Part& one) { return one.device->id == own.device; });
    if (bytes < before) {
      part.account.remove(share);
      part.taken -= slots;
    } else {
      part.account.put_back(share);
      part.taken += slots;
    }
    if (quota != nullptr) {
      bytes < before ? quota->remove(*part.device, share, slots)
                     : quota->add(*part.device, share, slots);
    }
  }
}

void Forecast::add(const Addition& addition) {
  const Demand& demand = addition.demand;
  Quota* quota = quota_to_change(demand.request.owner.uid);
  for (const Device* device : addition.devices) {
    Part& part = *std::ranges::find(parts_, device, &Part::device);
    part.account.add({demand.claim, addition.bytes});
    part.taken += demand.slots;
    if (quota != nullptr) {
      quota->add(*device, {demand.claim.holder, addition.bytes, demand.claim.processes},
                 demand.slots);
    }
  }
  if (demand.growing != nullptr) {
    growing_.insert(demand.growing);
  }
}

std::optional<Bytes> Forecast::room(const Device& device, const Demand& demand, Bytes bytes) const {
  const Part& part = *std::ranges::find(parts_, &device, &Part::device);
  const bool has_slots =
      demand.growing != nullptr ||
      (part.taken.attempts < device.record->max_active_attempts &&
       part.taken.streams + demand.slots.streams <= device.record->stream_pool_size);
  return has_slots ? part.account.room_after({demand.claim, bytes}) : std::nullopt;
}

bool Forecast::can_spare(const Device& device, const Demand& demand, Bytes bytes) const {
  const Part& part = *std::ranges::find(parts_, &device, &Part::device);
  return room(device, demand, bytes) && part.account.fits_unfreed({demand.claim, bytes});
}

bool Forecast::quota_allows(const Device& device, const Demand& demand, Bytes bytes) const {
  const std::uint32_t uid = demand.request.owner.uid;
  const auto changed = quotas_.find(uid);
  const Quota* quota = changed != quotas_.end() ? &changed->second : snapshot_->quota(uid);
  return quota == nullptr ||
         quota->room(device, demand.claim, demand.slots, demand.request.gpu_count) >= bytes;
}

}  // namespace gpuadmit::core
