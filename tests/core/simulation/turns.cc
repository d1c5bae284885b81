// The order of the queue: what each user has been granted lately, and who has overtaken whom.
#include <cmath>
#include <numbers>
#include <set>

#include "tests/core/simulation/auditor.h"

namespace audit {
namespace {

constexpr double kWeekInSeconds = 7 * 24 * 3600;
constexpr double kMinute = 60;
constexpr double kSmallestShare = 1e-3;

double in_gib(Bytes bytes) { return std::ldexp(static_cast<double>(bytes), -30); }

// A grant counts for a minute at once, and a growth for nothing.
double first_minute(const Ask& ask, Bytes bytes) {
  return ask.grows != 0 ? 0 : kMinute * in_gib(bytes * ask.gpus);
}

bool is_about(double a, double b, double slack = 0) {
  return std::abs(a - b) <= slack + 1e-11 * std::max(a, b);
}

bool is_same_line(const Ask& a, const Ask& b) {
  return a.user == b.user && a.priority == b.priority;
}

}  // namespace

void Auditor::move_clock(Time to) {
  const double seconds = static_cast<double>(to - now_) / 1000;
  const double rate = std::numbers::ln2 / kWeekInSeconds;
  for (auto& [user, share] : shares_) {
    double held = 0;
    for (const auto& [id, grant] : grants_) {
      held += grant.ask.user == user ? in_gib(grant.shown.bytes * grant.ask.gpus) : 0;
    }
    share.sum = share.sum * std::exp2(-seconds / kWeekInSeconds) -
                held * std::expm1(-rate * seconds) / rate;
    share.lag = std::max(seconds >= kMinute ? 0 : share.lag,
                         1.001 * kMinute * std::abs(held - rate * share.sum));
  }
  now_ = to;
}

void Auditor::forget_small_shares() {
  std::erase_if(shares_, [&](const auto& share) {
    return share.second.sum < kSmallestShare && std::ranges::none_of(grants_, [&](const auto& one) {
             return one.second.ask.user == share.first;
           });
  });
}

bool Auditor::has_waiter_at_front() const {
  return std::ranges::any_of(queue_, &Waiter::is_at_front);
}

// Behind the last of its line. Those at the front show no turn, but count all the same.
double Auditor::turn_of_arrival(const Waiter& arrival) const {
  std::map<Id, const Waiter*> line;
  for (const Waiter& other : queue_) {
    if (&other != &arrival && is_same_line(other.ask, arrival.ask)) {
      line[other.order] = &other;
    }
  }
  double turn = shares_.contains(arrival.ask.user) ? shares_.at(arrival.ask.user).sum : 0;
  for (const auto& [order, other] : line) {
    turn = (other->turn < 0 ? turn : other->turn) + first_minute(other->ask, other->ask.least);
  }
  // Users who have had equally much must tie, although this rounds otherwise than the ledger.
  const auto tie = std::ranges::find_if(queue_, [&](const Waiter& other) {
    return &other != &arrival && is_about(other.turn, turn);
  });
  return tie == queue_.end() ? turn : tie->turn;
}

void Auditor::turns_are(const std::map<Id, double>& turns) {
  bool have_changed = false;
  for (Waiter& waiter : queue_) {
    if (const auto told = turns.find(waiter.id); told != turns.end()) {
      have_changed = have_changed || (waiter.turn != told->second && !waiter.is_arriving);
      waiter.turn = told->second;
    }
  }
  for (Waiter& waiter : queue_) {
    if (waiter.is_arriving && !turns.contains(waiter.id)) {
      waiter.turn = fair_share_ ? turn_of_arrival(waiter) : 0;
    }
  }
  const auto goes_before = [](const Waiter& a, const Waiter& b) {
    return std::tuple(-a.ask.priority, a.turn, a.order) <
           std::tuple(-b.ask.priority, b.turn, b.order);
  };
  was_reordered_ = was_reordered_ || (have_changed && !std::ranges::is_sorted(queue_, goes_before));
  queue_.sort(goes_before);
  // A waiter that is owed a refusal still counts in the ledger's line.
  if (have_changed && owed_refusals_.empty()) {
    check_turns(turns, false);
  }
}

void Auditor::check_turns(const std::map<Id, double>& turns, bool may_lag) const {
  for (const Waiter& waiter : queue_) {
    if (!turns.contains(waiter.id)) {
      continue;
    }
    if (!fair_share_ || waiter.is_at_front()) {
      require(fair_share_ ? waiter.turn < 0 : waiter.turn == 0,
              "a waiter has a turn without fair share, or is overtaken too often");
      continue;
    }
    const Share share = shares_.contains(waiter.ask.user) ? shares_.at(waiter.ask.user) : Share{};
    double turn = share.sum;
    for (const Waiter& other : queue_) {
      // One that requeues gets its old place in its line only with the next pass.
      if (&other != &waiter && !other.is_arriving &&
          (other.order < waiter.order || waiter.is_arriving) &&
          is_same_line(other.ask, waiter.ask)) {
        turn += first_minute(other.ask, other.ask.least);
      }
    }
    require(waiter.turn >= 0, "a waiter went to the front early");
    require(is_about(waiter.turn, turn, may_lag ? share.lag : 0),
            "a turn is not what its user was granted lately and has waiting");
  }
}

// Only the step to the front is sure to be stored.
void Auditor::restored_with(Id id, std::uint32_t overtaken) {
  Waiter& waiter = *std::ranges::find(queue_, id, &Waiter::id);
  require(overtaken <= waiter.overtaken && (overtaken == waiter.overtaken || !waiter.is_at_front()),
          "a restart moved a waiter to the front, or away from it");
  waiter.overtaken = overtaken;
}

void Auditor::note_admission(Place granted, const Shown& shown, bool is_new) {
  const Ask& ask = granted->ask;
  shares_[ask.user].sum += is_new ? first_minute(ask, shown.bytes) : 0;
  if (fair_share_ && granted->turn >= 0) {
    count_overtakes(granted, shown.gpus);
  }
  // Until the next pass puts it at the front, no grant passes a waiter that is due there.
  for (Waiter& other : queue_) {
    if (fair_share_ && other.is_at_front() && other.turn >= 0) {
      other.later.clear();
    }
  }
}

void Auditor::count_overtakes(Place granted, GpuSet gpus) {
  const Ask& ask = granted->ask;
  std::map<Id, Waiter*> older;
  for (Waiter& other : queue_) {
    if (other.order < granted->order && !other.is_arriving && other.ask.priority == ask.priority) {
      older[other.order] = &other;
    }
  }
  std::set<std::uint32_t> done;
  Id last_to_reach_front = 0;
  const auto overtake = [&](Waiter& other) {
    if (done.contains(other.ask.user) || (other.is_at_front() && !holds(other))) {
      return false;
    }
    done.insert(other.ask.user);
    return !other.is_at_front() && ++other.overtaken == kOvertakesToFront;
  };
  for (const auto& [order, other] : older) {
    if (other->ask.user != ask.user && (could_ever_hold(other->ask) & gpus) != 0 &&
        overtake(*other)) {
      last_to_reach_front = order;
    }
  }
  // Whoever reaches the front has overtaken all that are older.
  for (const auto& [order, other] : older) {
    if (order < last_to_reach_front) {
      overtake(*other);
    }
  }
}

bool Auditor::holds(const Waiter& waiter) const {
  const Ask& ask = waiter.ask;
  return !waiter.stepped_aside && !ask.dry_run && !is_moot(ask) &&
         (ask.grows == 0 || waiter.is_patient()) && quota_allows(ask) &&
         count(fitting(ask, own_grants(addition_of(ask, 0, 0)))) >= ask.gpus;
}

std::vector<Id> Auditor::passers_of(const Waiter& waiter) const {
  std::vector<Id> found = waiter.later;
  std::erase_if(found, [&](Id id) {
    const auto grant = grants_.find(id);
    if (grant == grants_.end()) {
      return true;
    }
    const Grant& other = grant->second;
    const double turn = other.ask.user == waiter.ask.user ? waiter.turn : other.turn;
    return waiter.could_preempt(other.ask) ||
           std::tuple(-other.ask.priority, turn, other.order) <
               std::tuple(-waiter.ask.priority, waiter.turn, waiter.order);
  });
  return found;
}

}  // namespace audit
