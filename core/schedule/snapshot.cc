#include "core/schedule/snapshot.h"

namespace gpuadmit::core {

bool Demand::owns(const Grant& grant) const {
  if (!grant.request.cgroup.empty()) {
    return grant.request.cgroup == request.cgroup;
  }
  const auto& process = grant.request.process;
  return process ? process == request.process ||
                       std::ranges::find(request.ancestors, *process) != request.ancestors.end()
                 : &grant == growing;
}

Demand Snapshot::demand_of(const Waiter& waiter) const {
  const Request& request = waiter.request;
  const Plan* plan = waiter.plan ? &*waiter.plan : nullptr;
  if (const Grant* grant = waiter.grows ? grants.find(*waiter.grows) : nullptr;
      grant != nullptr && !grant->lingers()) {
    const Bytes more = saturating_sub(request.min_bytes, grant->bytes);
    return {request, waiter.rank(), {grant->holder()}, {}, more, more, grant, plan};
  }
  // A lease alone needs a holder that no grant and no other waiter has. No grant id has the top
  // bit.
  const GrantId id{static_cast<std::uint64_t>(waiter.arrival) | std::uint64_t{1} << 63U};
  return {request,
          waiter.rank(),
          claim_of(request, id),
          {1, request.streams},
          request.min_bytes,
          request.max_bytes,
          nullptr,
          plan};
}

std::optional<Room> Snapshot::room(const Device& device, const Demand& demand, const Stays& stays,
                                   const Addition* passer, std::span<const Addition> planned) {
  if (!device.open() || !device.could_ever_serve(demand.request)) {
    return std::nullopt;
  }
  Device::Left left = device.left(stays);
  Slots taken = left.slots;
  taken += demand.slots;
  std::optional<Prospect> passing;
  const auto lands_here = [&](const Addition& addition) {
    const bool is_here = std::ranges::count(addition.devices, &device) > 0;
    taken += is_here ? addition.demand.slots : Slots{};
    return is_here;
  };
  if (passer != nullptr && lands_here(*passer)) {
    passing.emplace(Prospect{passer->demand.claim, passer->bytes});
  }
  for (const Addition& one : planned) {
    if (lands_here(one)) {
      // At worst, all that it adopts stays beside its grant.
      const Claim& claim = one.demand.claim;
      add_to(left.shares, {claim, one.bytes + device.account.processes().claimed_bytes(claim)});
    }
  }
  const Record& record = *device.record;
  if (taken.attempts > record.max_active_attempts || taken.streams > record.stream_pool_size) {
    return std::nullopt;
  }
  const auto bytes = room_beside(device.account, std::move(left.shares),
                                 passing ? &*passing : nullptr, {demand.claim, demand.min_bytes});
  if (!bytes) {
    return std::nullopt;
  }
  return Room{taken.attempts < record.max_active_attempts ? *bytes : 0,
              record.stream_pool_size - taken.streams};
}

bool Snapshot::would_fit(const Demand& demand, const Stays& stays, const Addition* passer,
                         std::span<const Addition> planned) const {
  std::uint32_t fitting = 0;
  return std::ranges::any_of(devices, [&](const auto& device) {
    return room(*device, demand, stays, passer, planned) && ++fitting == demand.request.gpu_count;
  });
}

bool Snapshot::could_ever_fit(const Demand& demand, const Stays& stays) const {
  const Request& request = demand.request;
  std::optional<Quota> then;
  if (const auto limit = limits.quota_of(request.owner.uid)) {
    then.emplace(request.owner.uid, *limit, devices, stays);
  }
  const auto fits = [&](const auto& device) {
    const Record& record = *device->record;
    if (!device->could_ever_serve(request) || !record.installed()) {
      return device->could_ever_serve(request);
    }
    Device::Left left = device->left(stays);
    add_to(left.shares, {demand.claim, demand.min_bytes});
    Bytes granted = 0;
    std::uint64_t contexts = 0;
    for (const Share& share : left.shares) {
      granted += share.bytes;
      contexts += std::max<std::uint64_t>(1, share.processes);
    }
    return granted + record.context_bytes(contexts) <= record.resource_profile.grantable_bytes &&
           (contexts <= 1 || demand.growing != nullptr || !device->account.is_always_exclusive()) &&
           left.slots.attempts + demand.slots.attempts <= record.max_active_attempts &&
           left.slots.streams + demand.slots.streams <= record.stream_pool_size &&
           (!then ||
            then->room(*device, demand.claim, demand.slots, request.gpu_count) >= demand.min_bytes);
  };
  return std::ranges::count_if(devices, fits) >= request.gpu_count;
}

bool Snapshot::has_grant_to_spare(const Demand& demand) const {
  return demand.growing != nullptr ||
         (grants.all().size() < limits.grants &&
          grants.count_of(demand.request.owner.uid) < limits.grants_per_user);
}

const Quota* Snapshot::quota(std::uint32_t uid) const {
  const auto limit = limits.quota_of(uid);
  const auto all = [](const Grant& /*grant*/) { return true; };
  if (!limit) {
    return nullptr;
  }
  const auto [entry, is_new] = quotas_.try_emplace(uid, uid, *limit, devices, all);
  if (is_new && limits.count_foreign) {
    entry->second.count_strangers(devices);
  }
  return &entry->second;
}

QuotaRoom Snapshot::quota_room(const Demand& demand) const {
  const std::uint32_t uid = demand.request.owner.uid;
  return {demand, quota(uid),
          demand.growing == nullptr && grants.count_of(uid) >= limits.grants_per_user};
}

}  // namespace gpuadmit::core
