// What must be granted and what must not, found by trying every set of GPUs.
#include <algorithm>

#include "tests/core/simulation/auditor.h"

namespace audit {

// The GPUs that lack nothing but perhaps memory, and why there are too few if there are.
std::pair<GpuSet, std::optional<Reason>> Auditor::with_slots(const Ask& ask, Bytes bytes) const {
  GpuSet gpus = kAnyGpu;
  std::optional<Reason> reason;
  const auto keep = [&](Reason otherwise, GpuSet good) {
    gpus &= good;
    reason = !reason && count(gpus) < ask.gpus ? otherwise : reason;
  };
  keep(Reason::kNever, could_ever_hold(ask));
  keep(Reason::kQuota, within_quota(addition_of(ask, bytes, gpus), all_grants()));
  keep(Reason::kUnavailable, where(gpus, [](const Book& book) { return book.healthy; }));
  keep(Reason::kAttempts,
       where(gpus, [](const Book& book) { return book.attempts() < book.gpu.attempts; }));
  keep(Reason::kStreams, where(gpus, [&](const Book& book) {
         return book.streams() + ask.streams <= book.gpu.streams;
       }));
  return {gpus, reason};
}

bool Auditor::may_pass(const Waiter& waiter, const Addition& passer,
                       const std::vector<Addition>& planned) const {
  const Ask& ask = waiter.ask;
  if (waiter.stepped_aside || waiter.is_arriving || is_moot(ask) ||
      (could_ever_hold(ask) & passer.gpus) == 0) {
    return true;
  }
  const std::vector<Id> passers = passers_of(waiter);
  const auto counts = [&](const Addition& one) {
    return one.ask->grows == 0 ? !waiter.could_preempt(*one.ask)
                               : std::ranges::count(passers, one.ask->grows) > 0;
  };
  std::vector<Addition> counted;
  std::ranges::copy_if(planned, std::back_inserter(counted), counts);
  return !counts(passer) || count(fitting(ask, passers, kAnyGpu, &passer, counted)) >= ask.gpus ||
         !holds(waiter) || waits_for(waiter, passer);
}

// A plan that has been made may be held back only by a higher priority.
bool Auditor::may_pass_all(Place place, const Addition& passer, bool as_planned) const {
  for (auto ahead = queue_.begin(); ahead != place; ++ahead) {
    std::vector<Addition> planned;
    for (auto behind = std::next(ahead); behind != queue_.end() && !plans_.empty(); ++behind) {
      const Plan* plan = plan_of(behind->id);
      const Plan* own = as_planned ? plan_of(place->id) : nullptr;
      if (plan != nullptr && behind != place && !is_moot(behind->ask) &&
          behind->ask.priority >= place->ask.priority && (own == nullptr || plan < own)) {
        planned.push_back(addition_of(*plan));
      }
    }
    if ((!as_planned || ahead->ask.priority > place->ask.priority) &&
        !may_pass(*ahead, passer, planned)) {
      return false;
    }
  }
  return true;
}

bool Auditor::follows_plan(Place place, const Addition& addition) const {
  const Plan* plan = plan_of(place->id);
  return plan != nullptr && plan->gpus == addition.gpus &&
         addition.charge.bytes == addition_of(*plan).charge.bytes &&
         may_pass_all(place, addition, true);
}

bool Auditor::must_be_granted(Place place, Bytes bytes, bool after_sample) const {
  const Ask& ask = place->ask;
  if (const Grant* old = predecessor_of(ask)) {
    return holding_back(old->shown.gpus) == 0 && can_take_over(ask, bytes);
  }
  if (ask.grows != 0) {
    return !obstacle(place, after_sample) && !is_behind_a_plan(place) &&
           !grants_.at(ask.grows).recall;
  }
  // What a plan leaves over is judged only when it is granted: recalls.cc.
  const auto [gpus, reason] = with_slots(ask, bytes);
  if (reason || bytes > ask.most || is_behind_a_plan(place)) {
    return false;
  }
  Addition addition = addition_of(ask, bytes, gpus);
  GpuSet roomy = with_room(addition, after_sample);
  // The ledger adds one GPU at a time. So it need not find a set that passes only because of what
  // the asker adopts on another of its GPUs, nor search for one that suits several waiters at once.
  if (ask.gpus > 1) {
    for (addition.gpus = 1; addition.gpus <= roomy; addition.gpus *= 2) {
      roomy &= may_pass_all(place, addition) ? kAnyGpu : ~addition.gpus;
    }
  }
  if (ask.gpus > 1 && std::distance(queue_.begin(), place) > 1) {
    addition.gpus = roomy;
    return count(roomy) >= ask.gpus && may_pass_all(place, addition);
  }
  for (addition.gpus = roomy; addition.gpus != 0; addition.gpus = (addition.gpus - 1) & roomy) {
    if (count(addition.gpus) == ask.gpus && may_pass_all(place, addition)) {
      return true;
    }
  }
  return false;
}

std::optional<Reason> Auditor::obstacle(Place place, bool after_sample) const {
  const Ask& grown = place->ask;
  if (is_moot(grown)) {
    return Reason::kEnded;
  }
  const GpuSet gpus = grown.named;
  const Addition more = addition_of(grown, grown.least, gpus);
  if (more.charge.bytes == 0) {
    return std::nullopt;
  }
  if ((could_ever_hold(grown) & gpus) != gpus) {
    return Reason::kNever;
  }
  if (within_quota(more, all_grants()) != gpus) {
    return Reason::kQuota;
  }
  if (where(gpus, [](const Book& book) { return book.healthy; }) != gpus) {
    return Reason::kUnavailable;
  }
  if (with_room(more, after_sample) != gpus) {
    return Reason::kMemory;
  }
  const bool passes = may_pass_all(place, more) || follows_plan(place, more);
  return passes ? std::nullopt : std::optional(Reason::kQueuedAhead);
}

void Auditor::judge_refused_growth(Place place, const Call& call, Reason reason) const {
  const Ask& ask = place->ask;
  const std::optional<Reason> right = obstacle(place, call.deadline > now_);
  const bool is_final =
      right == Reason::kEnded ||
      !could_ever_fit(addition_of(ask, ask.least, could_ever_hold(ask)), {ask.grows});
  if (must_end(ask.grows) && !is_moot(ask) && ask.least > grants_.at(ask.grows).shown.bytes) {
    require(reason == Reason::kQueuedAhead, "a growth hides that its grant must end");
  } else if (reason == Reason::kDeadlock) {
    require(call.waits && is_deadlocked_growth(*place), "a deadlock is none");
  } else if (reason == Reason::kQueueFull) {
    require(queue_.size() > bounds_.waiters * (call.waits ? 1 : 2), "the queue is not full");
  } else if (call.waits && !is_final) {
    require(reason == Reason::kElapsed && call.deadline <= now_, "a growth's wait was cut short");
    require(disk_is_full || !must_be_granted(place, ask.least, false),
            "a growth that fits waited in vain");
  } else {
    // The ledger hopes for more from a sample than the auditor insists on, so it may get further.
    const bool is_kept = is_behind_a_plan(place) || (!is_final && grants_.at(ask.grows).recall);
    require(
        reason == right || (disk_is_full && reason == Reason::kUnavailable) ||
            (reason == Reason::kQueuedAhead && (right == Reason::kMemory || (!right && is_kept))),
        right ? "a growth was refused for the wrong reason"
              : "a resize was refused that the rules allow");
  }
}

void Auditor::judge_grant(Place place, const Shown& shown) const {
  const Ask& ask = place->ask;
  const Addition addition = addition_of(ask, shown.bytes, shown.gpus);
  require(count(shown.gpus) == ask.gpus && shown.bytes >= ask.least && shown.bytes <= ask.most,
          "a grant is not what was asked for");
  const Grant* old = predecessor_of(ask);
  if (taken_over_ != 0 ||
      (ask.dry_run && can_take_over(ask, shown.bytes) && old->shown.gpus == shown.gpus)) {
    require(can_take_over(ask, shown.bytes) && old->shown.gpus == shown.gpus &&
                (ask.dry_run || old->shown.id == taken_over_),
            "a lingering grant was taken over by another, or against the rules");
    return;
  }
  require(old == nullptr || !must_be_granted(place, std::min(ask.most, old->shown.bytes), false),
          "a successor left its predecessor lingering");
  judge_what_is_kept(place, addition);
  require(within_quota(addition, all_grants()) == shown.gpus, "a grant is over its user's quota");
  require((with_slots(ask, shown.bytes).first & shown.gpus) == shown.gpus,
          "a grant is on a GPU that is unsuitable, unhealthy, or out of attempts or streams");
  require(with_room(addition, false) == shown.gpus,
          "a grant breaks the ledger rule or the device rule");
  require(may_pass_all(place, addition) || follows_plan(place, addition),
          "a grant delays a waiter that it passed");
  require(old != nullptr || !must_be_granted(place, shown.bytes + 1, false),
          "a range got less than the most that fits");
  if (!ask.adopt && plans_.empty() && (ask.gpus == 1 || place == queue_.begin())) {
    judge_placement(place, shown);
  }
}

void Auditor::judge_placement(Place place, const Shown& shown) const {
  const Ask& ask = place->ask;
  const GpuSet roomy =
      with_room(addition_of(ask, shown.bytes, with_slots(ask, shown.bytes).first), false);
  // What a GPU that holds bytes back has available is a matter of opinion.
  if (roomy == shown.gpus || holding_back(roomy) != 0) {
    return;
  }
  std::vector<std::pair<std::int64_t, GpuSet>> order;
  for (std::size_t gpu = 0; gpu < books_.size(); ++gpu) {
    if (const GpuSet one = 1U << gpu;
        has(roomy, gpu) && may_pass_all(place, addition_of(ask, shown.bytes, one))) {
      Bytes available = shown.bytes;
      for (Bytes step = std::bit_floor(books_[gpu].gpu.grantable); step > 0; step /= 2) {
        available += with_room(addition_of(ask, available + step, one), false) != 0 ? step : 0;
      }
      order.emplace_back(static_cast<std::int64_t>(available) * (ask.pack ? 1 : -1), one);
    }
  }
  std::ranges::sort(order);
  for (std::size_t i = 0; i < ask.gpus; ++i) {
    require((order.at(i).second & shown.gpus) != 0, "a grant is not on the best GPU");
  }
}

void Auditor::judge_refusal(Place place, const Call& call, Reason reason,
                            bool waiting_can_help) const {
  const Ask& ask = place->ask;
  const auto [gpus, lack] = with_slots(ask, ask.least);
  const bool is_hopeless = !could_ever_fit(addition_of(ask, ask.least, could_ever_hold(ask)), {});
  if (reason == Reason::kDeadlock) {
    require(is_deadlock(ask) && !waiting_can_help, "a deadlock is none");
    return;
  }
  // A successor that lacks only a sample, or the disk, has no other reason.
  if (const Grant* old = predecessor_of(ask);
      old != nullptr && (holding_back(old->shown.gpus) != 0 || disk_is_full)) {
    return;
  }
  require(waiting_can_help != is_hopeless, "a refusal is wrong on whether waiting can help");
  if (disk_is_full && !lack) {
    return;
  }
  // A sample that is late for the call's deadline is not waited for.
  const bool is_late = call.deadline <= now_;
  const bool is_due =
      must_be_granted(place, ask.least, !is_late) || must_be_granted(place, ask.most, !is_late);
  if (reason == Reason::kQueueFull) {
    require(queue_.size() > bounds_.waiters * (is_due ? 2 : 1), "the queue is not full");
    return;
  }
  require(!is_due, "a request was refused that the rules allow, or will after a sample");
  if (call.waits && !is_hopeless) {
    require(reason == Reason::kElapsed && call.deadline <= now_, "a wait was cut short");
  } else if (lack) {
    require(reason == lack, "a refusal names the wrong reason");
  } else if (reason == Reason::kMemory) {
    require(count(with_room(addition_of(ask, ask.least, gpus), !is_late)) < ask.gpus,
            "a refusal blames memory that is there");
  } else {
    require(reason == Reason::kQueuedAhead && (place != queue_.begin() || is_behind_a_plan(place)),
            "a refusal blames an empty queue");
  }
}

void Auditor::check_state(const std::vector<Shown>& grants, std::size_t waiters) {
  require(owed_grants_.empty() && owed_refusals_.empty(), "a call is owed an answer");
  require(owed_ends_.empty() && taken_over_ == 0, "a grant outlived its cause to end");
  move_gates();
  require(
      std::ranges::equal(grants, grants_, {}, {}, [](const auto& one) { return one.second.shown; }),
      "a grant, its size, its gate or its lease is not as it should be");
  require(waiters == queue_.size() && waiters <= 2 * bounds_.waiters,
          "the queue has the wrong length");
  for (const Waiter& waiter : queue_) {
    const Ask& ask = waiter.ask;
    require(!is_moot(ask), "the growth of a grant that has ended waits");
    require(waiter.calls.empty() || !must_end(ask.grows), "a grant that must end waits to grow");
    require(could_ever_fit(addition_of(ask, ask.least, could_ever_hold(ask)),
                           ask.grows == 0 ? std::vector<Id>() : std::vector{ask.grows}),
            "a hopeless request waits");
    require(waiter.calls.empty() || !is_deadlock(ask), "a request waits in a deadlock");
    require(waiter.stepped_aside || now_ < waiter.holds_until, "a waiter holds for too long");
    require(!waiter.stepped_aside || !may_hold_again(waiter), "a waiter stays aside for too long");
    require(!waiter.calls.empty() || now_ < rejoin_deadline_, "a place is kept for ever");
    for (const Call& call : waiter.calls) {
      require(call.deadline > now_, "a call outlived its deadline");
      require(call.waits || holding_back(could_ever_hold(ask)) != 0, "a call waits for no sample");
    }
  }
}

void Auditor::check_status(std::size_t gpu, const Totals& totals, Bytes available) const {
  require(totals == books_[gpu].totals(), "a figure of the status is wrong");
  const Ask newcomer;
  const auto fits = [&](Bytes bytes) {
    return books_[gpu].healthy && with_room(addition_of(newcomer, bytes, 1U << gpu), false) != 0;
  };
  require((available == 0 || fits(available)) && !fits(available + 1),
          "available is not the most that fits");
}

void Auditor::check_nobody_is_kept_waiting(GpuSet sampling) const {
  for (auto place = queue_.begin(); place != queue_.end() && !disk_is_full; ++place) {
    const Ask& ask = place->ask;
    const bool awaits_sample = (holding_back(could_ever_hold(ask)) & sampling) != 0;
    require(place->calls.empty() || awaits_sample || !must_be_granted(place, ask.least, true),
            "a waiter that fits is not served, and no sample is coming");
  }
}

}  // namespace audit
