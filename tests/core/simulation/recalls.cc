// Which recalls are right, found by trying every set of grants.
#include <utility>

#include "tests/core/simulation/auditor.h"

namespace audit {
namespace {

// Larger sets are tried with one member left out at a time.
constexpr std::size_t kLargestSetToTryWhole = 6;

// Every way to ask less of the grants than these yields do.
std::vector<Yields> lesser_sets(const Yields& yields) {
  std::vector<Yields> sets;
  if (yields.size() > kLargestSetToTryWhole) {
    for (const auto& [id, keep] : yields) {
      sets.emplace_back(yields).erase(id);
    }
    return sets;
  }
  for (std::uint32_t members = 0; members + 1 < 1U << yields.size(); ++members) {
    Yields& set = sets.emplace_back();
    std::size_t place = 0;
    for (const auto& yield : yields) {
      if (has(members, place++)) {
        set.insert(yield);
      }
    }
  }
  return sets;
}

}  // namespace

// A holder that was asked only to shrink gets its whole grace to stop.
void Auditor::recall_for_good(Id grant) {
  Grant& own = grants_.at(grant);
  if (!own.recall || own.recall->keep > 0) {
    own.recall = Recall{.deadline = now_ + own.ask.grace};
    own.late_at = own.recall->deadline + kLateAfter;
    own.shown.late = false;
  }
  own.recall = Recall{0, 0, own.recall->deadline, true};
  own.shown.recalled = true;
  if (own.shown.lingers) {
    end(grant, End::kExited);
  }
}

bool Auditor::apply_time_limits() {
  bool any = false;
  for (auto next = grants_.begin(); next != grants_.end();) {
    const Grant& grant = (next++)->second;
    if (grant.ask.max_time > 0 && grant.created + grant.ask.max_time <= now_ && !grant.must_end()) {
      recall_for_good(grant.shown.id);
      any = true;
    }
  }
  return any;
}

Auditor::Place Auditor::place_of(Id waiter) const {
  return std::ranges::find(queue_, waiter, &Waiter::id);
}

const Plan* Auditor::plan_of(Id waiter) const {
  const auto found = std::ranges::find(plans_, waiter, &Plan::waiter);
  return found == plans_.end() ? nullptr : &*found;
}

Auditor::Addition Auditor::addition_of(const Plan& plan) const {
  const Ask& ask = place_of(plan.waiter)->ask;
  return addition_of(ask, ask.least, plan.gpus);
}

bool Auditor::is_behind_a_plan(Place place) const {
  return std::ranges::any_of(plans_, [&](const Plan& plan) {
    const Place other = place_of(plan.waiter);
    return other != place && (other == queue_.end() || other->ask.priority >= place->ask.priority);
  });
}

// The table of who may be recalled for whom. Equal priorities never preempt each other.
bool Auditor::offers(const Grant& grant, Bytes keep, const Ask& to) {
  const std::int32_t own = grant.ask.priority;
  const bool is_its_run =
      grant.ask.encloses && grant.ask.process != 0 &&
      (grant.ask.process == to.process || std::ranges::count(to.ancestors, grant.ask.process) > 0);
  if (grant.shown.id == to.grows || is_its_run || keep >= grant.shown.bytes) {
    return false;
  }
  if (grant.must_end()) {
    return keep == 0;
  }
  if (grant.ask.preemptible && own < to.priority && keep == 0) {
    return true;
  }
  return grant.idle && (own < to.priority || (own == to.priority && !to.spares_equals)) &&
         (keep == 0 ? grant.idle->can_stop : keep == grant.idle->keep);
}

// The plans before the waiter's own, or all that it may not undo. Nobody counts on a late holder.
Auditor::Future Auditor::future_before(Place place, bool is_its_plan) const {
  Future future;
  for (const Plan& plan : plans_) {
    const Place other = place_of(plan.waiter);
    if (other == place && is_its_plan) {
      break;
    }
    if (other == place || other == queue_.end() || other->ask.priority < place->ask.priority ||
        is_moot(other->ask)) {
      continue;
    }
    for (const auto& [id, keep] : plan.yields) {
      if (grants_.contains(id) && !grants_.at(id).shown.late && keep < grants_.at(id).shown.bytes) {
        future.yields[id] = keep;
      }
    }
    future.additions.push_back(addition_of(plan));
  }
  return future;
}

// Those of `among` on which the waiter would fit after these yields too, its quota included.
GpuSet Auditor::serving(Place place, Future future, const Yields& yields, GpuSet among) const {
  const Ask& ask = place->ask;
  future.yields.insert(yields.begin(), yields.end());
  const Addition addition = addition_of(ask, ask.least, among & could_ever_hold(ask));
  return fitting_in(future, addition) & within_quota(addition, all_grants(), future);
}

// The GPUs that grant, and on each of which the queue would let the waiter pass.
GpuSet Auditor::open_to(Place place) const {
  const Ask& ask = place->ask;
  return where(could_ever_hold(ask), [&](const Book& book) {
    const GpuSet one = 1U << static_cast<std::size_t>(&book - books_.data());
    return book.healthy && may_pass_all(place, addition_of(ask, ask.least, one));
  });
}

// The most that the waiter could ask of each grant that is not late and in no other plan.
Yields Auditor::all_offers(Place place, const Future& future,
                           const std::function<bool(const Grant&, Bytes)>& test) const {
  Yields all;
  for (const auto& [id, grant] : grants_) {
    const bool grows = std::ranges::any_of(
        future.additions, [&, own = id](const Addition& one) { return one.ask->grows == own; });
    for (const Bytes keep : {grant.idle.value_or(Idle{}).keep, Bytes{0}}) {
      if (!grant.shown.late && !grows && !future.yields.contains(id) &&
          offers(grant, keep, place->ask) && test(grant, keep)) {
        all[id] = keep;
      }
    }
  }
  return all;
}

// Whoever gave bytes up is of no higher priority than their waiter, so this keeps them out too.
void Auditor::judge_what_is_kept(Place place, const Addition& addition) const {
  Future future;
  for (const Plan& plan : plans_) {
    const Place other = place_of(plan.waiter);
    if (other == place || other == queue_.end() || other->ask.priority < place->ask.priority ||
        is_moot(other->ask)) {
      continue;
    }
    future.additions.push_back(addition_of(plan));
    Future counted_on = future;
    for (const auto& [id, keep] : plan.yields) {
      if (grants_.contains(id) && keep < grants_.at(id).shown.bytes) {
        counted_on.yields[id] = keep;
        if (!grants_.at(id).shown.late) {
          future.yields[id] = keep;
        }
      }
    }
    Addition there = addition;
    there.gpus &= plan.gpus;
    require(fitting_in(counted_on, there) == there.gpus,
            "a request took bytes that are kept for a waiter");
    require(other->ask.user != place->ask.user ||
                within_quota(addition, all_grants(), counted_on) == addition.gpus,
            "a request took quota that is kept for a waiter");
  }
}

void Auditor::judge_plan(const Plan& plan, bool is_new) const {
  const Place place = place_of(plan.waiter);
  const Ask& ask = place->ask;
  const Future before = future_before(place, true);
  const GpuSet healthy = where(plan.gpus, [](const Book& book) { return book.healthy; });
  require(count(plan.gpus) == ask.gpus &&
              serving(place, before, plan.yields, healthy) == plan.gpus &&
              may_pass_all(place, addition_of(plan), true),
          "a recall is in vain");
  require(plan.yields.empty() || place->waits(), "a request recalls that does not wait");
  // A new plan must pass the whole queue, and has every GPU to choose from. What the plans after
  // it count as passers is not known any more.
  const bool is_last = is_new && &plan == &plans_.back();
  require(!is_last || may_pass_all(place, addition_of(plan)),
          "a plan delays a waiter that it passes");
  const GpuSet among = plan.gpus | (is_last && !is_behind_a_plan(place) ? open_to(place) : 0);
  for (const Yields& less : lesser_sets(plan.yields)) {
    require(count(serving(place, before, less, among)) < ask.gpus,
            "a recalled set has a member to spare");
  }
  for (const auto& [id, keep] : plan.yields) {
    Yields less = plan.yields;
    less[id] = grants_.at(id).idle.value_or(Idle{}).keep;
    require(less[id] <= keep || !offers(grants_.at(id), less[id], ask) ||
                count(serving(place, before, less, plan.gpus)) < ask.gpus,
            "a grant is stopped where its shrinking would do");
  }
}

// For the only plan, made while no grant was recalled for a waiter: nothing better than its worst
// yield would do.
void Auditor::judge_preference(const Plan& plan) const {
  const auto rank = [](const Grant& grant, Bytes keep) {
    return std::tuple(!grant.must_end(), keep == 0, !grant.idle, grant.ask.priority,
                      grant.idle.value_or(Idle{}).worth, ~grant.first);
  };
  const Place place = place_of(plan.waiter);
  const Yields better = all_offers(place, {}, [&](const Grant& grant, Bytes keep) {
    return std::ranges::any_of(plan.yields, [&](const auto& taken) {
      return rank(grant, keep) < rank(grants_.at(taken.first), taken.second);
    });
  });
  require(count(serving(place, {}, better, open_to(place))) < place->ask.gpus,
          "a grant is recalled before one that should go first");
}

// A late holder is no offer, so this bounds the delay that one can cause.
void Auditor::judge_lack_of_plan(Place place) const {
  const Ask& ask = place->ask;
  const bool is_first = place == queue_.begin();
  if (!place->waits() || disk_is_full || predecessor_of(ask) != nullptr ||
      (ask.grows != 0 && grants_.at(ask.grows).recall) ||
      (!is_first && (ask.gpus > 1 || is_behind_a_plan(place)))) {
    return;
  }
  const Future before = future_before(place, false);
  const Yields all = all_offers(place, before, [](const Grant&, Bytes) { return true; });
  require(all.empty() || count(serving(place, before, all, open_to(place))) < ask.gpus,
          "a waiter that recalls would serve has none, or waits for a late holder");
}

void Auditor::check_recalls() {
  std::map<Id, std::pair<Id, Bytes>> planned;  // by grant: its waiter, and what it is to keep
  const bool was_calm =
      !std::exchange(had_recalls_, std::ranges::any_of(grants_, [](const auto& one) {
                       return one.second.recall && !one.second.must_end();
                     }));
  for (const Plan& plan : plans_) {
    for (const auto& [id, keep] : plan.yields) {
      require(planned.try_emplace(id, plan.waiter, keep).second, "a grant is recalled twice");
      require(grants_.at(id).recall.has_value(),
              "a plan counts on a grant that has not been asked");
    }
    const bool is_new = std::ranges::none_of(judged_plans_, [&](const Plan& old) {
      return old.number == plan.number && old.waiter == plan.waiter;
    });
    if (!place_of(plan.waiter)->calls.empty()) {
      judge_plan(plan, is_new && !recalled_a_lingerer_ && !was_reordered_);
    }
    if (is_new && was_calm && !recalled_a_lingerer_ && !was_reordered_ && plans_.size() == 1 &&
        !plan.yields.empty()) {
      judge_preference(plan);
    }
  }
  judged_plans_ = plans_;
  recalled_a_lingerer_ = was_reordered_ = false;
  for (const auto& [id, grant] : grants_) {
    if (const auto& recall = grant.recall; recall && !grant.must_end()) {
      const Place place = place_of(recall->waiter);
      require(place != queue_.end() && offers(grant, recall->keep, place->ask),
              "a recall outlived its waiter or its offer");
      require(planned.contains(id) ? planned.at(id) == std::pair(recall->waiter, recall->keep)
                                   : grant.shown.late,
              "a recall is in no plan");
    }
  }
  for (auto place = queue_.begin(); place != queue_.end(); ++place) {
    const Plan* plan = plan_of(place->id);
    const auto is_late = [&](const auto& yield) { return grants_.at(yield.first).shown.late; };
    if (plan == nullptr || std::ranges::any_of(plan->yields, is_late)) {
      judge_lack_of_plan(place);
    }
  }
  // The first plan has nobody before it to wait for.
  if (!plans_.empty() && planned.empty() && freeing_.empty() && !disk_is_full &&
      std::ranges::none_of(queue_, [](const Waiter& one) { return one.calls.empty(); })) {
    require(holding_back(kAnyGpu) != 0, "a waiter whose recalls were all obeyed is not served");
  }
}

}  // namespace audit
