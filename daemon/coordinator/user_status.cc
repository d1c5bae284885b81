#include "daemon/coordinator/user_status.h"

#include <algorithm>

#include "daemon/base/loop.h"
#include "daemon/usage/hours.h"

namespace gpuadmit::daemon {
namespace {

struct Sums {
  std::optional<std::uint32_t> uid;
  Bytes granted = 0;
  Bytes used = 0;
  Bytes ungranted = 0;
  std::uint32_t grants = 0;
  std::uint32_t waiters = 0;
};

std::map<std::string, Sums> sums_by_name(const core::Ledger& ledger) {
  std::map<std::string, Sums> users;
  const auto of = [&](const core::Owner& owner) -> Sums& {
    Sums& sums = users[owner.user];
    sums.uid = owner.uid;
    return sums;
  };
  for (const auto& [id, grant] : ledger.grants()) {
    Sums& sums = of(grant.request.owner);
    sums.granted += grant.bytes * grant.devices.size();
    ++sums.grants;
  }
  for (const auto& [rank, waiter] : ledger.queue()) {
    ++of(waiter.request.owner).waiters;
  }
  for (const auto& device : ledger.devices()) {
    for (const auto& [holder, grants] : device->holders) {
      of(grants.front()->request.owner).used += device->account.measured(holder);
    }
    for (const core::GpuProcess* process : device->strangers()) {
      Sums& sums = users[process->user.empty() ? usage::kUnknownUser : process->user];
      sums.uid = process->uid;
      sums.ungranted += process->bytes;
    }
  }
  return users;
}

void add(const Sums& sums, v1::UserStatus& out) {
  out.set_granted_bytes(out.granted_bytes() + sums.granted);
  out.set_used_bytes(out.used_bytes() + sums.used);
  out.set_ungranted_bytes(out.ungranted_bytes() + sums.ungranted);
  out.set_grant_count(out.grant_count() + sums.grants);
  out.set_waiter_count(out.waiter_count() + sums.waiters);
}

}  // namespace

std::vector<v1::UserStatus> status_of_users(const core::Ledger& ledger, std::size_t most) {
  const std::map<std::string, Sums> by_name = sums_by_name(ledger);
  std::vector<std::pair<std::string, Sums>> users(by_name.begin(), by_name.end());
  std::ranges::stable_sort(users, std::greater<>(), [](const auto& one) {
    return std::max(one.second.granted, one.second.used) + one.second.ungranted;
  });
  std::vector<v1::UserStatus> shown;
  for (const auto& [name, sums] : users) {
    if (shown.size() < most) {
      shown.emplace_back().set_user(name);
      if (const auto quota = sums.uid ? ledger.limits().quota_of(*sums.uid) : std::nullopt) {
        shown.back().set_quota_bytes(*quota);
      }
      if (sums.uid && ledger.limits().fair_share) {
        shown.back().set_granted_lately_gib_hours(ledger.shares().granted_lately(*sums.uid, now()) /
                                                  3600);
      }
    } else if (shown.size() == most) {
      shown.emplace_back().set_user(usage::kOthers);
    }
    add(sums, shown.back());
  }
  return shown;
}

}  // namespace gpuadmit::daemon
