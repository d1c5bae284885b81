#include "core/schedule/blockers.h"

#include <list>

namespace gpuadmit::core {
namespace {

enum class Kind { kOwn, kPasser, kAhead };

// The holders of one device, in the order in which they are let stay.
class StayingOrder {
 public:
  StayingOrder(const Device& device, const Waiter& waiter, const Demand& demand)
      : device_(device), demand_(demand) {
    for (const auto& [holder, grants] : device.holders) {
      const auto passed = [&](const Grant* grant) { return waiter.passed_by(*grant); };
      Entry& entry = entries_.emplace_back(Entry{Kind::kAhead, 0, grants.front()});
      if (demand.owns(*grants.front())) {
        entry.kind = Kind::kOwn;
      } else if (std::ranges::all_of(grants, passed)) {
        entry.kind = Kind::kPasser;
      }
      for (const Grant* grant : grants) {
        entry.bytes += grant->bytes;
      }
    }
    std::ranges::sort(entries_, {}, [](const Entry& one) {
      return std::tuple(one.kind, one.bytes, one.first->id);
    });
  }

  void add_left_over(std::vector<const Grant*>& found) const {
    const std::size_t staying = most_that_stay();
    for (std::size_t i = staying; i < entries_.size() && fits_beside(0); ++i) {
      const std::vector<Grant*>& grants = device_.holders.at(entries_[i].first->holder());
      found.insert(found.end(), grants.begin(), grants.end());
    }
  }

  bool is_left_over_when_last(const Demand& asker) {
    const auto is_askers = [&](const Entry& one) {
      return one.kind != Kind::kOwn && asker.owns(*one.first);
    };
    Kind kind = Kind::kOwn;
    for (const Entry& entry : entries_) {
      kind = is_askers(entry) ? entry.kind : kind;
    }
    std::erase_if(entries_, [&](const Entry& one) { return is_askers(one) || one.kind > kind; });
    const std::size_t staying = most_that_stay();
    return kind != Kind::kOwn && fits_beside(staying) && !fits_beside(staying, &asker);
  }

 private:
  struct Entry {
    Kind kind = Kind::kAhead;
    Bytes bytes = 0;
    const Grant* first = nullptr;
  };

  // Beside the first `count` holders, those of the waiter's own, and those of `also`.
  [[nodiscard]] bool fits_beside(std::size_t count, const Demand* also = nullptr) const {
    std::set<Holder> staying;
    for (std::size_t i = 0; i < count; ++i) {
      staying.insert(entries_[i].first->holder());
    }
    const Stays stays = [&](const Grant& grant) {
      return demand_.owns(grant) || (also != nullptr && also->owns(grant)) ||
             staying.contains(grant.holder());
    };
    return Snapshot::room(device_, demand_, stays).has_value();
  }

  [[nodiscard]] std::size_t most_that_stay() const {
    const auto fits_too = [&](const Entry& last) {
      return fits_beside(static_cast<std::size_t>(&last - entries_.data()) + 1);
    };
    return static_cast<std::size_t>(std::ranges::partition_point(entries_, fits_too) -
                                    entries_.begin());
  }

  const Device& device_;
  const Demand& demand_;
  std::vector<Entry> entries_;
};

bool has_grants(const Snapshot& snapshot, const Demand& demand) {
  const Request& request = demand.request;
  const auto has_any = [&](ProcessId process) { return snapshot.grants.has_any(process); };
  const auto is_there = [&](const auto& one) { return one->holders.contains(demand.claim.holder); };
  return demand.growing != nullptr || (request.process && has_any(*request.process)) ||
         std::ranges::any_of(request.ancestors, has_any) ||
         (!request.cgroup.empty() && std::ranges::any_of(snapshot.devices, is_there));
}

}  // namespace

std::vector<const Grant*> blocking_grants(const Snapshot& snapshot, const Waiter& waiter) {
  const Demand demand = snapshot.demand_of(waiter);
  std::vector<const Grant*> found;
  for (const auto& device : snapshot.devices) {
    StayingOrder(*device, waiter, demand).add_left_over(found);
  }
  std::ranges::sort(found, {}, &Grant::id);
  found.erase(std::unique(found.begin(), found.end()), found.end());
  return found;
}

bool waits_for(const Snapshot& snapshot, const Waiter& waiter, const Demand& asker) {
  if (!has_grants(snapshot, asker)) {
    return false;
  }
  const Demand demand = snapshot.demand_of(waiter);
  return std::ranges::any_of(snapshot.devices, [&](const auto& one) {
    return one->could_ever_serve(waiter.request) &&
           StayingOrder(*one, waiter, demand).is_left_over_when_last(asker);
  });
}

bool waits_for_itself(const Snapshot& snapshot, const Waiter& waiter, bool enclosing_only) {
  const Demand demand = snapshot.demand_of(waiter);
  const Stays stays = [&](const Grant& grant) {
    return demand.owns(grant) && (!enclosing_only || grant.request.encloses_command);
  };
  return (!waiter.grows || waiter.asked_to_wait()) && has_grants(snapshot, demand) &&
         !snapshot.could_ever_fit(demand, stays);
}

const Grant* deadlocked_growth(const Snapshot& snapshot, const Queue& queue, const Waiter& growth) {
  std::map<GrantId, const Waiter*> stuck(queue.growths().begin(), queue.growths().end());
  stuck[growth.grows.value()] = &growth;
  // A growth that fits beside the others that wait can be served, and its grant may then end.
  const auto goes_on = [&](const auto& entry) {
    const Demand demand = snapshot.demand_of(*entry.second);
    return demand.growing == nullptr || snapshot.could_ever_fit(demand, [&](const Grant& grant) {
      return stuck.contains(grant.id) && !demand.request.preempts(grant.request);
    });
  };
  const auto own = *stuck.find(*growth.grows);
  while (!goes_on(own)) {
    if (std::erase_if(stuck, goes_on) == 0) {
      stuck.erase(own.first);
      return stuck.empty() ? nullptr : snapshot.grants.find(stuck.begin()->first);
    }
    if (!stuck.contains(own.first)) {
      break;
    }
  }
  return nullptr;
}

std::vector<const Grant*> waiting_for_each_other(const Snapshot& snapshot, const Waiters& waiters) {
  std::list<Demand> stuck;
  std::multiset<ProcessId> waiting;  // the processes of those, with their ancestors
  for (const auto& [rank, waiter] : waiters) {
    const Request& request = waiter.request;
    if (const Demand demand = snapshot.demand_of(waiter); request.process && waiter.waits() &&
                                                          has_grants(snapshot, demand) &&
                                                          !waits_for_itself(snapshot, waiter)) {
      stuck.push_back(demand);
      waiting.insert(*request.process);
      waiting.insert(request.ancestors.begin(), request.ancestors.end());
    }
  }
  const Stays stays = [&](const Grant& grant) {
    return grant.request.process && waiting.contains(*grant.request.process);
  };
  // A waiter that fits beside all who wait can be served, and its holder may then end.
  const auto goes_on = [&](const Demand& demand) {
    if (!snapshot.could_ever_fit(demand, stays)) {
      return false;
    }
    waiting.erase(waiting.find(demand.request.process.value()));
    for (const ProcessId& ancestor : demand.request.ancestors) {
      waiting.erase(waiting.find(ancestor));
    }
    return true;
  };
  while (stuck.remove_if(goes_on) > 0) {
  }
  std::vector<const Grant*> found;
  for (const auto& [id, grant] : snapshot.grants.all()) {
    if (stays(grant)) {
      found.push_back(&grant);
    }
  }
  return found;
}

}  // namespace gpuadmit::core
