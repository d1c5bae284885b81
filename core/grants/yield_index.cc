#include "core/grants/yield_index.h"

#include <utility>

namespace gpuadmit::core {

void YieldIndex::note(const Grant& grant) {
  const auto list = [&](auto& in, const auto& key, bool belongs) {
    if (belongs && !grant.ended()) {
      in.emplace(key, &grant);
    } else {
      in.erase(key);
    }
  };
  list(recallable_, grant.id, grant.request.preemptible || grant.idle || grant.recall);
  list(recalled_, grant.id, grant.recall.has_value());
  if (grant.request.linger_ms > 0) {
    list(lingering_, std::pair(grant.request.label, grant.id), grant.lingers());
  }
}

void YieldIndex::note_yield(const Grant& grant, const Devices& devices) {
  if (!grant.recall || grant.late()) {
    return;
  }
  for (const GrantDevice& part : grant.devices) {
    const Account& account = device_at(devices, part.device).account;
    for (const auto& [pid, entry] : account.processes().by_pid()) {
      if (entry.holder == grant.holder()) {
        freeing_.insert(
            {grant.late_deadline, part.device, entry.process.id, account.overrun(grant.holder())});
      }
    }
  }
}

bool YieldIndex::advance(Instant now) {
  const bool is_due = next_deadline() <= now;
  while (next_deadline() <= now) {
    freeing_.erase(freeing_.begin());
  }
  return is_due;
}

void YieldIndex::postpone_deadlines(Duration by) {
  for (Freeing one : std::exchange(freeing_, {})) {
    one.until += by;
    freeing_.insert(std::move(one));
  }
}

std::vector<const Grant*> YieldIndex::lingering(const std::string& label) const {
  std::vector<const Grant*> found;
  if (lingering_.empty()) {
    return found;  // without a copy of the label, since a pass asks this for every waiter
  }
  for (auto one = lingering_.lower_bound({label, {}});
       one != lingering_.end() && one->first.first == label; ++one) {
    found.push_back(one->second);
  }
  return found;
}

}  // namespace gpuadmit::core
