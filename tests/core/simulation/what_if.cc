// What would hold if only some grants were left, worked out on copies of the books.
#include <algorithm>
#include <limits>

#include "tests/core/simulation/auditor.h"

namespace audit {
namespace {

// Grants that are only being thought about. Each is its own holder if it has no process.
constexpr Id kPasser = std::numeric_limits<Id>::max();
constexpr Id kWaiter = kPasser - 1;

bool contains(const auto& ids, Id id) { return std::ranges::find(ids, id) != ids.end(); }

void append(std::vector<Id>& ids, const std::vector<Id>& more) {
  ids.insert(ids.end(), more.begin(), more.end());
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

Sums sums_of(const Book& book, const std::vector<Id>& grants) {
  Sums sums;
  for (const Charge& charge : book.charges()) {
    if (contains(grants, charge.grant)) {
      sums.add(charge);
    }
  }
  return sums;
}

}  // namespace

Auditor::Addition Auditor::addition_of(const Ask& ask, Bytes bytes, GpuSet gpus) {
  return {{kPasser, ask.process == 0 ? kPasser : ask.process, bytes, ask.processes, ask.streams},
          &ask,
          gpus,
          ask.adopt};
}

Auditor::Addition Auditor::growth_of(const Grant& grant, Bytes more) {
  return {{grant.shown.id, grant.holder, more}, &grant.ask, grant.shown.gpus};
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

GpuSet Auditor::within_quota(const Addition& addition, const std::vector<Id>& staying) const {
  if (addition.ask->user != 0) {
    return addition.gpus;
  }
  std::vector<Id> own = staying;
  std::erase_if(own, [&](Id id) { return grants_.at(id).ask.user != 0; });
  const Bytes quota = bounds_.quota_of_user_0;
  Bytes left = quota;
  for (const Book& book : books_) {
    left -= sums_of(book, own).against_quota(book.gpu.fixed);
  }
  return where(addition.gpus, [&](const Book& book) {
    Sums sums = sums_of(book, own);
    const Bytes before = sums.against_quota(book.gpu.fixed);
    sums.add(addition.charge);
    return sums.against_quota(book.gpu.fixed) - before <= left / addition.ask->gpus &&
           (quota >= book.gpu.grantable ||
            (sums.attempts <= book.gpu.attempts / 2 && sums.streams <= book.gpu.streams / 2));
  });
}

bool Auditor::quota_allows(const Ask& ask) const {
  return count(within_quota(addition_of(ask, ask.least, could_ever_hold(ask)), all_grants())) >=
         ask.gpus;
}

GpuSet Auditor::fitting(const Ask& ask, std::vector<Id> staying, GpuSet among,
                        const Addition* passer) const {
  append(staying, {kPasser, kWaiter});
  return where(could_ever_hold(ask) & among, [&](const Book& present) {
    Book book = present;
    book.set_past_aside(ask.process);
    if (passer != nullptr &&
        has(passer->gpus, static_cast<std::size_t>(&present - books_.data()))) {
      book.set_past_aside(passer->charge.holder);
      book.admit(passer->charge, passer->adopt);
    }
    book.admit(
        {kWaiter, ask.process == 0 ? kWaiter : ask.process, ask.least, ask.processes, ask.streams},
        ask.adopt);
    return book.healthy && book.holds_with_only(staying);
  });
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
  return quota_allows(ask) && count(fitting(ask, waiter.earlier)) >= ask.gpus;
}

// On some GPU the others are let stay in turn, passers first and the smallest first, until the next
// would not fit. Is there then no room for the asker's grants?
bool Auditor::waits_for(const Waiter& waiter, const Addition& asker) const {
  const std::vector<Id> own = own_grants(addition_of(waiter.ask, 0, 0));
  const std::vector<Id> askers = own_grants(asker);
  for (std::size_t gpu = 0; gpu < books_.size(); ++gpu) {
    // Whether it has a grant that did not pass, its bytes, and its grants.
    using Turn = std::tuple<bool, Bytes, std::vector<Id>>;
    std::map<Id, Turn> holders;
    Turn last;
    for (const Charge& charge : books_[gpu].charges()) {
      if (charge.grant != 0 && !contains(own, charge.grant)) {
        auto& [is_ahead, bytes, ids] =
            contains(askers, charge.grant) ? last : holders[charge.holder];
        is_ahead = is_ahead || !contains(waiter.passers, charge.grant);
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
