#include "core/grants/device.h"

#include <algorithm>

namespace gpuadmit::core {

void Lanes::take(std::uint32_t lane) {
  for (; end_ < lane; ++end_) {
    gaps_.insert(end_);
  }
  end_ = std::max(end_, lane + 1);
  gaps_.erase(lane);
}

bool Device::suits(const Request& request) const {
  const bool named =
      request.devices.empty() || std::ranges::find(request.devices, id) != request.devices.end();
  return named &&
         (!request.min_capability || record->facts.compute_capability >= request.min_capability);
}

Use use_of(const Grant& grant) {
  const Request& request = grant.request;
  return {UseKind::kGranted,
          grant.bytes,
          request.process ? request.process->pid : 0,
          request.owner.user,
          request.label.empty() ? request.process_name : request.label,
          format_grant_id(grant.id)};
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
          static_cast<std::uint32_t>(saturating_sub(record->max_active_attempts, grants.size())),
      .free_streams = static_cast<std::uint32_t>(saturating_sub(record->stream_pool_size, streams)),
  };
  if (status.cause.empty() && !record->installed()) {
    status.cause = record->memory_manager_installation.cause;
  }
  account.explain(claim, status);
  if (!open()) {
    status.available_bytes = 0;
    status.limited_by_free = false;
  }
  std::set<HolderId> seen;
  for (const auto& [grant_id, grant] : grants) {
    status.uses.push_back(use_of(*grant));
    const HolderId holder = holder_of(grant->request, grant_id);
    if (const Bytes over = account.overrun(holder); over > 0 && seen.insert(holder).second) {
      status.uses.push_back(overrun_of(*grant, over));
    }
  }
  std::ranges::stable_sort(status.uses, std::greater<>(), &Use::bytes);
  status.uses.resize(std::min(status.uses.size(), most_uses));
  return status;
}

Use overrun_of(const Grant& grant, Bytes bytes) {
  Use use = use_of(grant);
  use.kind = UseKind::kOverrun;
  use.bytes = bytes;
  return use;
}

}  // namespace gpuadmit::core
