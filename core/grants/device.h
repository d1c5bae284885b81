// One device as the ledger sees it: its record, condition, account and grants.
#pragma once

#include <map>
#include <memory>
#include <set>

#include "core/account/terms_check.h"
#include "core/device/health.h"
#include "core/grants/grant.h"

namespace gpuadmit::core {

// Hands out the lowest free number.
class Lanes {
 public:
  [[nodiscard]] std::uint32_t lowest() const { return gaps_.empty() ? end_ : *gaps_.begin(); }
  void take(std::uint32_t lane);
  void give_back(std::uint32_t lane) { gaps_.insert(lane); }

 private:
  std::set<std::uint32_t> gaps_;
  std::uint32_t end_ = 0;
};

// Who may be granted a device.
struct Users {
  std::vector<std::string> names;  // as the config has them. Empty: everyone.
  std::set<std::uint32_t> uids;
  std::set<std::uint32_t> gids;

  [[nodiscard]] bool include(const Owner& owner) const;
};

// What a grant or a growth takes of each of its devices, beside bytes.
struct Slots {
  std::uint64_t attempts = 0;
  std::uint64_t streams = 0;

  void operator+=(Slots more) { *this = {attempts + more.attempts, streams + more.streams}; }
  void operator-=(Slots less) { *this = {attempts - less.attempts, streams - less.streams}; }
};

struct Device {
  // What some of its grants take together.
  struct Left {
    std::vector<Share> shares;  // one for each holder
    Slots slots;
  };

  DeviceId id;
  std::shared_ptr<const Record> record;
  Condition condition{Health::kUnknown, "waiting for its first sample"};
  Account account;
  std::map<Holder, std::vector<Grant*>> holders;  // each with its grants, oldest first
  Lanes lanes;
  std::uint64_t attempts = 0;
  std::uint64_t streams = 0;
  std::set<Holder> overrunning;  // already reported
  TermsCheck terms_check;
  Users users;
  Instant sampled_at = kNever;
  // Since when its samples have told without a gap who uses it. kNever while they do not.
  Instant watched_since = kNever;

  void add(Grant& grant);
  void remove(Grant& grant);
  [[nodiscard]] GrantDevice& part_of(Grant& grant) const;

  [[nodiscard]] bool open() const {
    return condition.health == Health::kHealthy && record->installed();
  }
  // Whether the request may use this device at all, by name, user and capability. A process can use
  // a MIG instance only alone.
  [[nodiscard]] bool suits(const Request& request) const;
  // Whether it suits the request, which would fit on it if it were idle.
  [[nodiscard]] bool could_ever_serve(const Request& request) const;
  [[nodiscard]] Left left(const Stays& stays) const;
  // The holder's oldest grant here, which shows its use and its peak. Null if it has none.
  [[nodiscard]] Grant* first_grant_of(const Holder& holder) const;
  // The processes that use memory here without a grant. None while its last sample is stale.
  [[nodiscard]] std::vector<const GpuProcess*> strangers() const;
  [[nodiscard]] CgroupHolders cgroups() const;
  [[nodiscard]] Use overrun_of(const Holder& holder) const;
  [[nodiscard]] DeviceStatus status(const Claim& claim, std::size_t most_uses) const;
};

// In the order of their ordinals.
using Devices = std::vector<std::unique_ptr<Device>>;

Device* find_device(const Devices& devices, const DeviceId& id);
// For an id that is known to be there.
Device& device_at(const Devices& devices, const DeviceId& id);

// Sorts them, largest first, and drops all but `count`.
void keep_largest(std::vector<Use>& uses, std::size_t count);

}  // namespace gpuadmit::core
