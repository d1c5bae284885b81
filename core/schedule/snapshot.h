// A view of the devices and their grants that answers one question: would this fit if only those
// grants were left? It changes nothing.
#pragma once

#include <span>

#include "core/account/projection.h"
#include "core/grants/grant_table.h"
#include "core/grants/quota.h"
#include "core/schedule/waiter.h"

namespace gpuadmit::core {

// What a waiter would add to each of its devices, whether as a new grant or as growth.
struct Demand {
  const Request& request;
  Rank rank;
  Claim claim;
  Slots slots;
  Bytes min_bytes = 0;
  Bytes max_bytes = 0;
  const Grant* growing = nullptr;
  const Plan* plan = nullptr;

  // Whether the grant is of its own holder: of its cgroup, of its process, or of an ancestor, in
  // whose tree it is.
  [[nodiscard]] bool owns(const Grant& grant) const;
  [[nodiscard]] Stays own_grants() const {
    return [this](const Grant& grant) { return owns(grant); };
  }
};

// A demand at one size, on devices that have been chosen for it.
struct Addition {
  const Demand& demand;
  Bytes bytes = 0;
  std::vector<Device*> devices;
  // It is its waiter's plan, which only a waiter of a higher priority may still hold back.
  bool is_planned = false;
};

// What one more holder could be granted on a device.
struct Room {
  Bytes bytes = 0;
  std::uint64_t streams = 0;
};

// What its user's limits leave a demand.
struct QuotaRoom {
  const Demand& demand;
  const Quota* quota = nullptr;  // null for a user who has none
  bool has_too_many_grants = false;

  // The most that the demand may add to this device.
  [[nodiscard]] Bytes on(const Device& device) const {
    if (has_too_many_grants) {
      return 0;
    }
    return quota == nullptr
               ? kMaxBytes
               : quota->room(device, demand.claim, demand.slots, demand.request.gpu_count);
  }
};

class Snapshot {
 public:
  Snapshot(const Devices& all_devices, const GrantTable& all_grants, const Limits& current_limits)
      : devices(all_devices), grants(all_grants), limits(current_limits) {}

  // Call it after any change to what it looks at.
  void refresh() { quotas_.clear(); }

  [[nodiscard]] Demand demand_of(const Waiter& waiter) const;

  // Nothing if the demand would not fit on this device, beside the grants that stay, `passer` and
  // `planned`. Otherwise what would be left. Strangers, overruns and health count as they are.
  [[nodiscard]] static std::optional<Room> room(const Device& device, const Demand& demand,
                                                const Stays& stays,
                                                const Addition* passer = nullptr,
                                                std::span<const Addition> planned = {});
  // Whether that is so on enough devices.
  [[nodiscard]] bool would_fit(const Demand& demand, const Stays& stays,
                               const Addition* passer = nullptr,
                               std::span<const Addition> planned = {}) const;
  // The same at the very best: every device healthy, no stranger and no overrun. The quota counts.
  [[nodiscard]] bool could_ever_fit(const Demand& demand, const Stays& stays) const;

  // Whether the limits on the number of grants leave room for the demand.
  [[nodiscard]] bool has_grant_to_spare(const Demand& demand) const;
  // Null for a user who has none.
  [[nodiscard]] const Quota* quota(std::uint32_t uid) const;
  [[nodiscard]] QuotaRoom quota_room(const Demand& demand) const;

  const Devices& devices;
  const GrantTable& grants;
  const Limits& limits;

 private:
  mutable std::map<std::uint32_t, Quota> quotas_;  // by uid, each worked out when first needed
};

}  // namespace gpuadmit::core
