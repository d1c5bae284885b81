#include "core/grants/device.h"

#include <algorithm>

#include "core/base/cgroups.h"
#include "core/base/check.h"

namespace gpuadmit::core {

void Lanes::take(std::uint32_t lane) {
  for (; end_ < lane; ++end_) {
    gaps_.insert(end_);
  }
  end_ = std::max(end_, lane + 1);
  gaps_.erase(lane);
}

bool Users::include(const Owner& owner) const {
  return names.empty() || uids.contains(owner.uid) ||
         std::ranges::any_of(owner.groups, [&](std::uint32_t gid) { return gids.contains(gid); });
}

GrantDevice& Device::part_of(Grant& grant) const {
  return *std::ranges::find(grant.devices, id, &GrantDevice::device);
}

void Device::add(Grant& grant) {
  const Request& request = grant.request;
  GrantDevice& part = part_of(grant);
  std::vector<Grant*>& of_holder = holders[grant.holder()];
  of_holder.push_back(&grant);
  if (of_holder.size() > 1) {
    of_holder.front()->shared_its_holder = grant.shared_its_holder = true;
  }
  lanes.take(part.lane);
  ++attempts;
  streams += request.streams;
  account.add(claim_of(request, grant.id), grant.bytes, 1);
  part.used_bytes = account.measured(grant.holder());
  part.peak_bytes = std::max(part.peak_bytes, part.used_bytes);
}

void Device::remove(Grant& grant) {
  const auto own = holders.find(grant.holder());
  std::erase(own->second, &grant);
  if (own->second.empty()) {
    holders.erase(own);
    terms_check.forget(grant.holder());
  }
  lanes.give_back(part_of(grant).lane);
  --attempts;
  streams -= grant.request.streams;
  account.hold_back({grant.holder(), grant.bytes, grant.request.processes}, 1);
}

bool Device::suits(const Request& request) const {
  const bool named =
      request.devices.empty() || std::ranges::find(request.devices, id) != request.devices.end();
  return named && users.include(request.owner) &&
         (request.gpu_count == 1 || !record->facts.mig_instance) &&
         (!request.min_capability || record->facts.compute_capability >= request.min_capability);
}

bool Device::could_ever_serve(const Request& request) const {
  if (!record->installed()) {
    return record->memory_manager_installation.retry_can_help && suits(request);
  }
  return saturating_add(request.min_bytes, record->context_bytes(request.processes)) <=
             record->resource_profile.grantable_bytes &&
         request.streams <= record->stream_pool_size &&
         (request.processes <= 1 || !account.is_always_exclusive()) && suits(request);
}

Device::Left Device::left(const Stays& stays) const {
  Left left;
  for (const auto& [holder, grants] : holders) {
    Bytes bytes = 0;
    std::uint64_t processes = 0;
    for (const Grant* grant : grants) {
      if (stays(*grant)) {
        bytes += grant->bytes;
        processes += grant->request.processes;
        left.slots += {1, grant->request.streams};
      }
    }
    if (bytes > 0) {
      left.shares.push_back({holder, bytes, processes});
    }
  }
  return left;
}

Grant* Device::first_grant_of(const Holder& holder) const {
  const auto found = holders.find(holder);
  return found == holders.end() ? nullptr : found->second.front();
}

std::vector<const GpuProcess*> Device::strangers() const {
  std::vector<const GpuProcess*> found;
  for (const auto& [pid, entry] : account.processes().by_pid()) {
    if (!entry.holder && entry.process.bytes > 0 && !condition.is_stale) {
      found.push_back(&entry.process);
    }
  }
  return found;
}

CgroupHolders Device::cgroups() const {
  CgroupHolders found;
  for (auto one = holders.lower_bound(Cgroup{}); one != holders.end(); ++one) {
    const auto& [holder, grants] = *one;
    found.insert_or_assign(std::get<Cgroup>(holder).name, holder);
    for (const Grant* grant : grants) {
      for (const std::string& pod : grant->request.pods) {
        found.try_emplace(cgroup_of_pod(pod), holder);
      }
    }
  }
  return found;
}

Use Device::overrun_of(const Holder& holder) const {
  Use use = first_grant_of(holder)->use();
  use.kind = UseKind::kOverrun;
  use.bytes = account.overrun(holder);
  return use;
}

DeviceStatus Device::status(const Claim& claim, std::size_t most_uses) const {
  DeviceStatus status{
      .uuid = id,
      .device_ordinal = record->device_ordinal,
      .model_name = record->model_name,
      .health = condition.health,
      .cause = condition.cause,
      .device_health_generation = record->device_health_generation,
      .capacity_bytes = record->capacity_bytes,
      .driver_bytes = record->resource_profile.driver_bytes,
      .grantable_bytes = record->resource_profile.grantable_bytes,
      .free_attempts =
          static_cast<std::uint32_t>(saturating_sub(record->max_active_attempts, attempts)),
      .free_streams = static_cast<std::uint32_t>(saturating_sub(record->stream_pool_size, streams)),
  };
  if (status.cause.empty() && !record->installed()) {
    status.cause = record->memory_manager_installation.cause;
  }
  if (account.is_exclusive()) {
    const bool has_context = account.has_context_for(claim, View::kAfterSample);
    status.free_attempts = std::min(status.free_attempts, has_context ? 1U : 0U);
  }
  account.explain(claim, status);
  if (!open()) {
    status.available_bytes = 0;
    status.limited_by_free = false;
  }
  std::vector<const Grant*> oldest_first;
  for (const auto& [holder, grants] : holders) {
    oldest_first.insert(oldest_first.end(), grants.begin(), grants.end());
  }
  std::ranges::sort(oldest_first, {}, &Grant::id);
  for (const Grant* grant : oldest_first) {
    status.uses.push_back(grant->use());
    if (const Holder holder = grant->holder();
        account.overrun(holder) > 0 && first_grant_of(holder) == grant) {
      status.uses.push_back(overrun_of(holder));
    }
  }
  keep_largest(status.uses, most_uses);
  return status;
}

Device* find_device(const Devices& devices, const DeviceId& id) {
  const auto found = std::ranges::find(devices, id, &Device::id);
  return found == devices.end() ? nullptr : found->get();
}

Device& device_at(const Devices& devices, const DeviceId& id) {
  Device* device = find_device(devices, id);
  invariant(device != nullptr, "a device has a record before it is used");
  return *device;
}

void keep_largest(std::vector<Use>& uses, std::size_t count) {
  std::ranges::stable_sort(uses, std::greater<>(), &Use::bytes);
  uses.resize(std::min(uses.size(), count));
}

}  // namespace gpuadmit::core
