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

bool Auditor::may_pass(const Waiter& waiter, const Addition& passer) const {
  const Ask& ask = waiter.ask;
  if (waiter.stepped_aside || ask.dry_run || (could_ever_hold(ask) & passer.gpus) == 0 ||
      !quota_allows(ask)) {
    return true;
  }
  return count(fitting(ask, waiter.passers, kAnyGpu, &passer)) >= ask.gpus ||
         count(fitting(ask, own_grants(addition_of(ask, 0, 0)))) < ask.gpus ||
         waits_for(waiter, passer);
}

bool Auditor::may_pass_all(Place place, const Addition& passer) const {
  return std::all_of(queue_.begin(), place,
                     [&](const Waiter& one) { return may_pass(one, passer); });
}

bool Auditor::must_be_granted(Place place, Bytes bytes, bool after_sample) const {
  const Ask& ask = place->ask;
  const auto [gpus, reason] = with_slots(ask, bytes);
  if (reason || bytes > ask.most) {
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

std::optional<Reason> Auditor::obstacle(const Resize& resize, bool after_sample) const {
  if (!grants_.contains(resize.grant)) {
    return Reason::kEnded;
  }
  const Grant& grant = grants_.at(resize.grant);
  const GpuSet gpus = grant.shown.gpus;
  if (resize.bytes <= grant.shown.bytes) {
    return std::nullopt;
  }
  Ask grown = grant.ask;
  grown.least = resize.bytes;
  const Addition more = growth_of(grant, resize.bytes - grant.shown.bytes);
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
  const bool delays = std::ranges::any_of(queue_, [&](const Waiter& waiter) {
    return std::ranges::count(waiter.passers, resize.grant) > 0 && !may_pass(waiter, more);
  });
  return delays ? std::optional(Reason::kQueuedAhead) : std::nullopt;
}

void Auditor::judge_grant(Place place, const Shown& shown) const {
  const Ask& ask = place->ask;
  const Addition addition = addition_of(ask, shown.bytes, shown.gpus);
  require(count(shown.gpus) == ask.gpus && shown.bytes >= ask.least && shown.bytes <= ask.most,
          "a grant is not what was asked for");
  require(within_quota(addition, all_grants()) == shown.gpus, "a grant is over its user's quota");
  require((with_slots(ask, shown.bytes).first & shown.gpus) == shown.gpus,
          "a grant is on a GPU that is unsuitable, unhealthy, or out of attempts or streams");
  require(with_room(addition, false) == shown.gpus,
          "a grant breaks the ledger rule or the device rule");
  require(may_pass_all(place, addition), "a grant delays a waiter that it passed");
  require(!must_be_granted(place, shown.bytes + 1, false),
          "a range got less than the most that fits");
  if (!ask.adopt && (ask.gpus == 1 || place == queue_.begin())) {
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
  require(waiting_can_help != is_hopeless, "a refusal is wrong on whether waiting can help");
  if (disk_is_full && !lack) {
    return;
  }
  // A sample that is late for the call's deadline is not waited for.
  const bool is_late = call.deadline <= now_;
  const bool is_due =
      must_be_granted(place, ask.least, !is_late) || must_be_granted(place, ask.most, !is_late);
  if (reason == Reason::kQueueFull) {
    require(queue_.size() + resizes_.size() > bounds_.waiters * (is_due ? 2 : 1),
            "the queue is not full");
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
    require(reason == Reason::kQueuedAhead && place != queue_.begin(),
            "a refusal blames an empty queue");
  }
}

void Auditor::check_state(const std::vector<Shown>& grants, std::size_t waiters) {
  require(owed_grants_.empty() && owed_refusals_.empty(), "a call is owed an answer");
  require(owed_ends_.empty(), "a grant outlived its cause to end");
  move_gates();
  require(
      std::ranges::equal(grants, grants_, {}, {}, [](const auto& one) { return one.second.shown; }),
      "a grant, its size, its gate or its lease is not as it should be");
  require(waiters == queue_.size() + resizes_.size() && waiters <= 2 * bounds_.waiters,
          "the queue has the wrong length");
  for (const Waiter& waiter : queue_) {
    const Ask& ask = waiter.ask;
    require(could_ever_fit(addition_of(ask, ask.least, could_ever_hold(ask)), {}),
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
  for (const auto& [call, resize] : resizes_) {
    require(resize.deadline > now_, "a resize outlived its deadline");
    require(
        grants_.contains(resize.grant) && holding_back(grants_.at(resize.grant).shown.gpus) != 0,
        "a resize waits for no sample");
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
