// What would hold if only some grants were left, worked out on copies of the books.
#include <algorithm>
#include <limits>

#include "tests/core/simulation/auditor.h"

namespace audit {
namespace {

// Grants that are only being thought about. Each is its own holder if it has no process.
constexpr Id kPasser = std::numeric_limits<Id>::max();
constexpr Id kWaiter = kPasser - 1;
constexpr Id kFirstPlanned = kPasser - 1000;

bool contains(const auto& ids, Id id) { return std::ranges::find(ids, id) != ids.end(); }

void append(std::vector<Id>& ids, const std::vector<Id>& more) {
  ids.insert(ids.end(), more.begin(), more.end());
}

// A grant that is only being thought about gets this id. Growth keeps its grant's.
Charge renamed(Charge charge, Id id) {
  charge.holder = charge.holder == kPasser ? id : charge.holder;
  charge.grant = charge.grant == kPasser ? id : charge.grant;
  return charge;
}

// A GPU's charges by holder.
struct Sums {
  std::map<Id, std::pair<Bytes, Bytes>> holders;  // bytes and declared contexts
  std::uint32_t attempts = 0;
  std::uint32_t streams = 0;

  void add(const Charge& charge) {
    holders[charge.holder].first += charge.bytes;
    holders[charge.holder].second += charge.processes;
    attempts += charge.streams > 0 ? 1 : 0;  // a growth brings neither
    streams += charge.streams;
  }
  [[nodiscard]] Bytes against_quota(Bytes fixed) const {
    Bytes total = 0;
    for (const auto& [holder, has] : holders) {
      total += std::max(fixed, has.first + (std::max<Bytes>(1, has.second) - 1) * fixed);
    }
    return total;
  }
  [[nodiscard]] Bytes against_ledger(Bytes fixed) const {
    Bytes total = 0;
    for (const auto& [holder, has] : holders) {
      total += has.first + std::max<Bytes>(1, has.second) * fixed;
    }
    return total - fixed;
  }
};

Sums sums_of(const Book& book, const std::vector<Id>& grants, const Yields& yields = {}) {
  Sums sums;
  for (Charge charge : book.charges()) {
    charge.bytes = yields.contains(charge.grant) ? yields.at(charge.grant) : charge.bytes;
    if (contains(grants, charge.grant) && charge.bytes > 0) {
      sums.add(charge);
    }
  }
  return sums;
}

}  // namespace

Auditor::Addition Auditor::addition_of(const Ask& ask, Bytes bytes, GpuSet gpus) const {
  if (ask.grows != 0) {
    const Grant& grant = grants_.at(ask.grows);
    return {{ask.grows, grant.holder, bytes - std::min(bytes, grant.shown.bytes)}, &ask, gpus};
  }
  return {{kPasser, ask.process == 0 ? kPasser : ask.process, bytes, ask.processes, ask.streams},
          &ask,
          gpus,
          ask.adopt};
}

// Whether it is the growth of a grant that has no holder any more.
bool Auditor::is_moot(const Ask& ask) const {
  return ask.grows != 0 && (!grants_.contains(ask.grows) || grants_.at(ask.grows).shown.lingers);
}

GpuSet Auditor::where(GpuSet among, const std::function<bool(const Book&)>& test) const {
  GpuSet found = 0;
  for (std::size_t gpu = 0; gpu < books_.size(); ++gpu) {
    found |= has(among, gpu) && test(books_[gpu]) ? 1U << gpu : 0;
  }
  return found;
}

GpuSet Auditor::could_ever_hold(const Ask& ask) const {
  return where(ask.named == 0 ? kAnyGpu : ask.named, [&](const Book& book) {
    return book.gpu.capability >= ask.capability && ask.streams <= book.gpu.streams &&
           ask.least + (std::max(1U, ask.processes) - 1) * book.gpu.fixed <= book.gpu.grantable;
  });
}

GpuSet Auditor::holding_back(GpuSet among) const {
  return where(among, [](const Book& book) { return book.healthy && book.holds_back(); });
}

GpuSet Auditor::with_room(const Addition& addition, bool after_sample) const {
  return where(addition.gpus, [&](Book book) {
    book.admit(addition.charge, addition.adopt);
    if (after_sample && !book.rules_hold()) {
      book.clear_held_back();
    }
    return book.rules_hold();
  });
}

std::vector<Id> Auditor::all_grants() const {
  std::vector<Id> all;
  all.reserve(grants_.size());
  for (const auto& [id, grant] : grants_) {
    all.push_back(id);
  }
  return all;
}

std::vector<Id> Auditor::own_grants(const Addition& asker) const {
  std::vector<Id> own;
  for (const auto& [id, grant] : grants_) {
    if (grant.holder == asker.charge.holder || contains(asker.ask->ancestors, grant.holder)) {
      own.push_back(id);
    }
  }
  return own;
}

GpuSet Auditor::within_quota(const Addition& addition, const std::vector<Id>& staying,
                             const Future& future) const {
  if (addition.ask->user != 0) {
    return addition.gpus;
  }
  std::vector<Id> own = staying;
  std::erase_if(own, [&](Id id) { return grants_.at(id).ask.user != 0; });
  const Bytes quota = bounds_.quota_of_user_0;
  const auto sums_then = [&](const Book& book) {
    Sums sums = sums_of(book, own, future.yields);
    Id id = kFirstPlanned;
    for (const Addition& one : future.additions) {
      if (one.ask->user == 0 && has(one.gpus, static_cast<std::size_t>(&book - books_.data()))) {
        sums.add(renamed(one.charge, ++id));
      }
    }
    return sums;
  };
  Bytes left = quota;
  for (const Book& book : books_) {
    left -= std::min(left, sums_then(book).against_quota(book.gpu.fixed));
  }
  return where(addition.gpus, [&](const Book& book) {
    Sums sums = sums_then(book);
    const Bytes before = sums.against_quota(book.gpu.fixed);
    sums.add(addition.charge);
    return sums.against_quota(book.gpu.fixed) - before <= left / addition.ask->gpus &&
           (quota >= book.gpu.grantable || addition.ask->grows != 0 ||
            (sums.attempts <= book.gpu.attempts / 2 && sums.streams <= book.gpu.streams / 2));
  });
}

bool Auditor::quota_allows(const Ask& ask) const {
  return count(within_quota(addition_of(ask, ask.least, could_ever_hold(ask)), all_grants())) >=
         ask.gpus;
}

GpuSet Auditor::fitting(const Ask& ask, std::vector<Id> staying, GpuSet among,
                        const Addition* passer, const std::vector<Addition>& planned) const {
  append(staying, {kPasser, kWaiter, ask.grows == 0 ? kWaiter : ask.grows});
  return where(could_ever_hold(ask) & among, [&](const Book& present) {
    Book book = present;
    book.set_past_aside(ask.process);
    const auto add = [&](const Addition& one, Id id) {
      if (has(one.gpus, static_cast<std::size_t>(&present - books_.data()))) {
        book.set_past_aside(one.charge.holder);
        book.admit(renamed(one.charge, id), one.adopt);
        staying.push_back(id);
      }
    };
    for (std::size_t i = 0; i < planned.size(); ++i) {
      add(planned[i], kFirstPlanned + i);
    }
    if (passer != nullptr) {
      add(*passer, kPasser);
    }
    add(addition_of(ask, ask.least, kAnyGpu), kWaiter);
    return book.healthy && book.holds_with_only(staying);
  });
}

// By the two rules, the attempts and the streams. A holder that has yielded frees its memory.
GpuSet Auditor::fitting_in(const Future& future, const Addition& addition) const {
  return where(addition.gpus, [&](const Book& present) {
    const auto gpu = static_cast<std::size_t>(&present - books_.data());
    Book book = present;
    if (addition.ask->grows != 0) {
      book.gpu.attempts = book.gpu.streams = std::numeric_limits<std::uint32_t>::max();
    }
    for (const Freeing& one : freeing_) {
      if (one.gpu == gpu) {
        book.expect_freed(one.process, one.overrun);
      }
    }
    std::vector<Id> staying = all_grants();
    for (const auto& [id, keep] : future.yields) {
      if (const Shown& grant = grants_.at(id).shown; keep == 0) {
        std::erase(staying, id);
      } else if (has(grant.gpus, gpu)) {
        book.shrink(id, grant.bytes - keep);
      }
    }
    std::vector<Addition> additions = future.additions;
    additions.push_back(addition);
    for (const Addition& one : additions) {
      if (has(one.gpus, gpu)) {
        staying.push_back(kFirstPlanned + staying.size());
        book.set_past_aside(one.charge.holder);
        book.admit(renamed(one.charge, staying.back()), one.adopt);
      }
    }
    return book.holds_with_only(staying);
  });
}

const Auditor::Grant* Auditor::predecessor_of(const Ask& ask) const {
  for (const auto& [id, grant] : grants_) {
    const Ask& old = grant.ask;
    const GpuSet suitable = where(ask.named == 0 ? kAnyGpu : ask.named, [&](const Book& book) {
      return book.gpu.capability >= ask.capability;
    });
    if (grant.shown.lingers && ask.grows == 0 && old.label == ask.label && old.user == ask.user &&
        ask.least <= grant.shown.bytes && ask.gpus == old.gpus && ask.streams <= old.streams &&
        ask.processes <= std::max(1U, old.processes) && (grant.shown.gpus & ~suitable) == 0 &&
        (!old.preemptible || (ask.preemptible && ask.priority <= old.priority))) {
      return &grant;
    }
  }
  return nullptr;
}

bool Auditor::can_take_over(const Ask& ask, Bytes bytes) const {
  const Grant* old = predecessor_of(ask);
  return old != nullptr && bytes <= std::min(ask.most, old->shown.bytes) &&
         old->shown.gpus == where(old->shown.gpus, [&](Book book) {
           book.drop(old->shown.id);
           book.admit(addition_of(ask, bytes, 0).charge, ask.adopt);
           return book.healthy && book.rules_hold();
         });
}

// Whether it is among growths of which none fits beside the grants of the others.
bool Auditor::is_deadlocked_growth(const Waiter& growth) const {
  std::vector<const Waiter*> all;
  for (const Waiter& one : queue_) {
    if (one.ask.grows != 0 && one.survives_restart && !is_moot(one.ask)) {
      all.push_back(&one);
    }
  }
  const auto own = static_cast<std::size_t>(std::ranges::find(all, &growth) - all.begin());
  for (std::uint32_t set = 1; set < 1U << all.size(); ++set) {
    bool is_stuck = has(set, own) && count(set) > 1;
    for (std::size_t i = 0; i < all.size() && is_stuck; ++i) {
      const Ask& ask = all[i]->ask;
      std::vector<Id> staying;
      for (std::size_t other = 0; other < all.size(); ++other) {
        if (has(set, other) && !all[i]->could_preempt(all[other]->ask)) {
          staying.push_back(all[other]->ask.grows);
        }
      }
      is_stuck = !has(set, i) ||
                 !could_ever_fit(addition_of(ask, ask.least, could_ever_hold(ask)), staying);
    }
    if (is_stuck) {
      return true;
    }
  }
  return false;
}

// With every GPU healthy, and neither strangers nor overruns.
bool Auditor::could_ever_fit(const Addition& addition, const std::vector<Id>& staying) const {
  return count(where(within_quota(addition, staying), [&](const Book& book) {
           Sums sums = sums_of(book, staying);
           sums.add(addition.charge);
           return sums.against_ledger(book.gpu.fixed) <= book.gpu.grantable &&
                  sums.attempts <= book.gpu.attempts && sums.streams <= book.gpu.streams;
         })) >= addition.ask->gpus;
}

bool Auditor::is_deadlock(const Ask& ask) const {
  const Addition addition = addition_of(ask, ask.least, could_ever_hold(ask));
  std::vector<Id> enclosing = own_grants(addition);
  std::erase_if(enclosing, [&](Id id) { return !grants_.at(id).ask.encloses; });
  return ask.refuses_deadlock && could_ever_fit(addition, {}) &&
         !could_ever_fit(addition, enclosing);
}

bool Auditor::may_hold_again(const Waiter& waiter) const {
  const Ask& ask = waiter.ask;
  return !ask.dry_run && !is_moot(ask) && (ask.grows == 0 || waiter.is_patient()) &&
         quota_allows(ask) && count(fitting(ask, waiter.earlier)) >= ask.gpus;
}

// On some GPU the others are let stay in turn, passers first and the smallest first, until the next
// would not fit. Is there then no room for the asker's grants?
bool Auditor::waits_for(const Waiter& waiter, const Addition& asker) const {
  const std::vector<Id> own = own_grants(addition_of(waiter.ask, 0, 0));
  const std::vector<Id> askers = own_grants(asker);
  const std::vector<Id> passers = passers_of(waiter);
  for (std::size_t gpu = 0; gpu < books_.size(); ++gpu) {
    // Whether it has a grant that did not pass, its bytes, and its grants.
    using Turn = std::tuple<bool, Bytes, std::vector<Id>>;
    std::map<Id, Turn> holders;
    Turn last;
    for (const Charge& charge : books_[gpu].charges()) {
      if (charge.grant != 0 && !contains(own, charge.grant)) {
        auto& [is_ahead, bytes, ids] =
            contains(askers, charge.grant) ? last : holders[charge.holder];
        is_ahead = is_ahead || !contains(passers, charge.grant);
        bytes += charge.bytes;
        ids.push_back(charge.grant);
      }
    }
    std::vector<Turn> turns;
    turns.reserve(holders.size());
    for (const auto& [holder, turn] : holders) {
      turns.push_back(turn);
    }
    std::ranges::sort(turns);
    std::vector<Id> staying = own;
    const auto fits_with = [&](std::vector<Id> more) {
      append(more, staying);
      return fitting(waiter.ask, more, 1U << gpu) != 0;
    };
    for (const auto& [is_ahead, bytes, ids] : turns) {
      if ((is_ahead && !std::get<bool>(last)) || !fits_with(ids)) {
        break;
      }
      append(staying, ids);
    }
    if (std::get<Bytes>(last) > 0 && fits_with({}) && !fits_with(askers)) {
      return true;
    }
  }
  return false;
}

}  // namespace audit
