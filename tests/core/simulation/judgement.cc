// What must be granted and what must not, found by trying every set of GPUs.
#include <algorithm>
#include <bit>
#include <limits>

#include "tests/core/simulation/auditor.h"

namespace audit {
namespace {

// Grants that are only being thought about. Each is its own holder if it has no process.
constexpr Id kPasser = std::numeric_limits<Id>::max();
constexpr Id kWaiter = kPasser - 1;
constexpr GpuSet kAnyGpu = ~GpuSet{0};

std::uint32_t count(GpuSet set) { return static_cast<std::uint32_t>(std::popcount(set)); }

}  // namespace

Auditor::Addition Auditor::addition_of(const Ask& ask, Bytes bytes, GpuSet gpus) {
  return {{kPasser, ask.process == 0 ? kPasser : ask.process, bytes, ask.processes, ask.streams},
          ask.adopt,
          gpus};
}

template <class Test>
GpuSet Auditor::where(GpuSet among, Test test) const {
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

// Both are for each of the request's GPUs.
Bytes Auditor::quota(const Ask& ask) const {
  return ask.user == 0 ? bounds_.quota_of_user_0 / ask.gpus : std::numeric_limits<Bytes>::max();
}

Bytes Auditor::quota_left(const Ask& ask) const {
  Bytes left = bounds_.quota_of_user_0;
  for (const auto& [id, grant] : grants_) {
    left -= grant.ask.user == 0 ? grant.shown.bytes * grant.ask.gpus : 0;
  }
  return ask.user == 0 ? left / ask.gpus : quota(ask);
}

// The GPUs that lack nothing but perhaps memory, and why there are too few if there are.
std::pair<GpuSet, std::optional<Reason>> Auditor::with_slots(const Ask& ask) const {
  GpuSet gpus = could_ever_hold(ask);
  std::optional<Reason> reason;
  const auto keep = [&](Reason otherwise, auto test) {
    gpus = where(gpus, test);
    reason = !reason && count(gpus) < ask.gpus ? otherwise : reason;
  };
  keep(Reason::kNever, [](const Book&) { return true; });
  keep(Reason::kQuota, [&, left = quota_left(ask)](const Book&) { return ask.least <= left; });
  keep(Reason::kUnavailable, [](const Book& book) { return book.healthy; });
  keep(Reason::kAttempts, [](const Book& book) { return book.attempts() < book.gpu.attempts; });
  keep(Reason::kStreams,
       [&](const Book& book) { return book.streams() + ask.streams <= book.gpu.streams; });
  return {gpus, reason};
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

// Beside `passer` and the grants that passed it before, or without a passer beside no grant.
bool Auditor::would_fit(const Waiter& waiter, const Addition* passer) const {
  const Ask& ask = waiter.ask;
  std::vector<Id> staying = passer == nullptr ? std::vector<Id>() : waiter.passers;
  staying.insert(staying.end(), {kPasser, kWaiter});
  const GpuSet fitting = where(could_ever_hold(ask), [&](const Book& present) {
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
  return count(fitting) >= ask.gpus;
}

bool Auditor::may_pass(const Waiter& waiter, const Addition& passer) const {
  const Ask& ask = waiter.ask;
  const bool is_delayed_by_others =
      !ask.dry_run && ask.least <= quota_left(ask) && (could_ever_hold(ask) & passer.gpus) != 0;
  return !is_delayed_by_others || would_fit(waiter, &passer) || !would_fit(waiter, nullptr);
}

bool Auditor::may_pass_all(Place place, const Addition& passer) const {
  return std::all_of(queue_.begin(), place,
                     [&](const Waiter& one) { return may_pass(one, passer); });
}

bool Auditor::must_be_granted(Place place, Bytes bytes, bool after_sample) const {
  const Ask& ask = place->ask;
  const auto [gpus, reason] = with_slots(ask);
  if (reason || bytes > std::min(ask.most, quota_left(ask))) {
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
  const Addition more{{resize.grant, grant.holder, resize.bytes - grant.shown.bytes}, false, gpus};
  if ((could_ever_hold(grown) & gpus) != gpus) {
    return Reason::kNever;
  }
  if (more.charge.bytes > quota_left(grown)) {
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
  require(shown.bytes <= quota_left(ask), "a grant is over its user's quota");
  require((with_slots(ask).first & shown.gpus) == shown.gpus,
          "a grant is on a GPU that is unsuitable, unhealthy, or out of attempts or streams");
  require(with_room(addition, false) == shown.gpus,
          "a grant breaks the ledger rule or the device rule");
  require(may_pass_all(place, addition), "a grant delays a waiter that it passed");
  require(!must_be_granted(place, shown.bytes + 1, false),
          "a range got less than the most that fits");
  if (ask.gpus == 1 || place == queue_.begin()) {
    judge_placement(place, shown);
  }
}

void Auditor::judge_placement(Place place, const Shown& shown) const {
  const Ask& ask = place->ask;
  const GpuSet roomy = with_room(addition_of(ask, shown.bytes, with_slots(ask).first), false);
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
  const auto [gpus, lack] = with_slots(ask);
  const bool is_hopeless = lack == Reason::kNever || ask.least > quota(ask);
  require(waiting_can_help != is_hopeless, "a refusal is wrong on whether waiting can help");
  if (disk_is_full && !lack) {
    return;
  }
  const bool is_due =
      must_be_granted(place, ask.least, true) || must_be_granted(place, ask.most, true);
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
    require(count(with_room(addition_of(ask, ask.least, gpus), true)) < ask.gpus,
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
  require(waiters == queue_.size() && waiters <= 2 * bounds_.waiters,
          "the queue has the wrong length");
  for (const Waiter& waiter : queue_) {
    const Ask& ask = waiter.ask;
    require(count(could_ever_hold(ask)) >= ask.gpus && ask.least <= quota(ask),
            "a hopeless request waits");
    require(!waiter.calls.empty() || now_ < rejoin_deadline_, "a place is kept for ever");
    for (const Call& call : waiter.calls) {
      require(call.deadline > now_ || holding_back(could_ever_hold(ask)) != 0,
              "a call outlived its wait");
    }
  }
  for (const auto& [call, resize] : resizes_) {
    require(
        grants_.contains(resize.grant) && holding_back(grants_.at(resize.grant).shown.gpus) != 0,
        "a resize waits for no sample");
  }
}

void Auditor::check_status(std::size_t gpu, const Totals& totals, Bytes available) const {
  require(totals == books_[gpu].totals(), "a figure of the status is wrong");
  const auto fits = [&](Bytes bytes) {
    return books_[gpu].healthy && with_room(addition_of({}, bytes, 1U << gpu), false) != 0;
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
