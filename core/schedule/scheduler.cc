#include "core/schedule/scheduler.h"

#include "core/base/check.h"
#include "core/schedule/blockers.h"
#include "core/schedule/prefetch.h"

namespace gpuadmit::core {
namespace {

constexpr std::size_t kMostCallsPerWaiter = 16;
constexpr Instant kAtOnce{};

}  // namespace

Waiter::Call make_call(CallId id, Duration wait, Instant now) {
  const bool waits = wait > Duration::zero();
  return {id, now + (waits ? wait : kSampleTimeout), waits};
}

Scheduler::Scheduler(const Devices& devices, GrantTable& grants, RequestLog& log,
                     const Limits& limits, SchedulerListener& listener)
    : grants_(grants),
      log_(log),
      listener_(listener),
      queue_(log, listener),
      snapshot_(devices, grants, limits),
      next_arrival_(static_cast<std::uint64_t>(grants.next_id())) {}

Status Scheduler::join(Arrival arrival, const Waiter::Call& call) {
  Waiter& waiter = *queue_.by_arrival().at(arrival);
  if (waiter.calls.size() >= kMostCallsPerWaiter) {
    return failure(ErrorCode::kLimitReached,
                   waiter.grows ? "grant_id: " : "request_id: ", kMostCallsPerWaiter,
                   " calls wait with this id already");
  }
  queue_.add_call(waiter, call);
  note_change();
  return Done{};
}

void Scheduler::give_arrival(Waiter& waiter) {
  waiter.arrival = waiter.arrival == Arrival{} ? Arrival{next_arrival_++} : waiter.arrival;
}

void Scheduler::arrive(Waiter waiter, Instant now) {
  if (closed_) {
    refuse_all(waiter, {closing_refusal()});
    return;
  }
  // Those who were here first get what this batch has freed so far. A shrink takes nothing of that.
  if (snapshot_.demand_of(waiter).min_bytes > 0) {
    serve(now);
  }
  store_failure_.reset();
  const bool has_old_place = waiter.arrival != Arrival{};
  give_arrival(waiter);
  waiter.turn = turns_.turn_of(waiter.request, now);
  waiter.since = now;
  waiter.hold = {now, grants_.next_id()};
  if (try_waiter(waiter, now)) {
    return;
  }
  if (const std::optional<Decision> reason = reason_not_to_queue(waiter)) {
    refuse_all(waiter, explain(snapshot_, queue_, waiter, *reason, now));
    return;
  }
  schedule_pass(waiter.hold.end(snapshot_.limits.hold));
  Waiter& queued = queue_.add(std::move(waiter));
  rule_.note_arrival(queued);
  turns_.note_arrival(queued);
  schedule_pass(snapshot_.limits.fair_share ? now + kTurnInterval : kNever);
  // It may hold back the plans of lower priorities, or belong before others of its user.
  const auto& planned = queue_.planned();
  if ((!planned.empty() && planned.rbegin()->first.priority < queued.request.priority) ||
      (has_old_place && snapshot_.limits.fair_share)) {
    note_change();
  }
  plan(queued, now);
}

std::optional<Decision> Scheduler::reason_not_to_queue(const Waiter& waiter) const {
  // A request that needs only a sample may exceed the queue's limits up to twice over. Otherwise a
  // full queue would get it refused although its memory is free.
  const std::size_t factor = waiter.awaits_sample ? 2 : 1;
  if (queue_.all().size() >= factor * snapshot_.limits.waiters ||
      queue_.count_of(waiter.request.owner.uid) >= factor * snapshot_.limits.waiters_per_user) {
    return Decision{.reason = RefusalReason::kQueueFull};
  }
  const Grant* other =
      waiter.grows && waiter.waits() ? deadlocked_growth(snapshot_, queue_, waiter) : nullptr;
  return other == nullptr ? std::nullopt : std::optional(deadlock_with(*other));
}

void Scheduler::note_change() {
  snapshot_.refresh();
  planner_.refresh();
  schedule_pass(kAtOnce);
}

// A grant calls for another pass: it can turn a waiter ahead into one that holds nobody back.
// Holders hear of the plans only after the last pass, so none is recalled and spared in one batch.
void Scheduler::serve(Instant now) {
  while (next_pass_ <= now) {
    next_pass_ = kNever;
    if (closed_) {
      return;
    }
    update_order(now);
    try_all(now);
    if (next_pass_ > now && planner_.update_recalls(grants_, now)) {
      note_change();
    }
    schedule_pass(planner_.next_deadline(now));
  }
}

// Brings each waiter's turn and hold up to this time.
void Scheduler::update_order(Instant now) {
  grants_.shares().advance(now);
  turns_.reorder(now);
  planner_.refresh();
  // A lone waiter's turn must be up to date too, since the next arrival is compared with it.
  if (snapshot_.limits.fair_share && !queue_.all().empty()) {
    schedule_pass(now + kTurnInterval);
  }
  for (Waiter* waiter : queue_.in_order()) {
    if (const std::optional<Hold> hold = rule_.next_hold(*waiter, now)) {
      queue_.set_hold(*waiter, *hold);
    }
    if (!waiter->hold.stepped_aside) {
      schedule_pass(waiter->hold.end(snapshot_.limits.hold));
    }
  }
}

void Scheduler::try_all(Instant now) {
  store_failure_.reset();
  const std::vector<Waiter*> order = queue_.in_order();  // a copy, since waiters leave on the way
  for (std::size_t i = 0; i < order.size(); ++i) {
    prefetch(std::span(order).subspan(i + 1));
    planner_.review(now, listener_.can_store());
    if (Waiter& waiter = *order[i]; try_waiter(waiter, now)) {
      remove(waiter);
    } else {
      plan(waiter, now);
    }
  }
}

void Scheduler::plan(Waiter& waiter, Instant now) {
  if (grants_.yielding().recallable().empty() && queue_.planned().empty()) {
    return;
  }
  const bool can_store = listener_.can_store();
  schedule_pass(can_store ? kNever : now + kStoreRetry);
  if (!waiter.plan && planner_.plan(waiter, can_store)) {
    schedule_pass(kAtOnce);
  }
}

// Answers the calls that can be answered now. Returns whether the waiter is done.
bool Scheduler::try_waiter(Waiter& waiter, Instant now) {
  const Demand demand = snapshot_.demand_of(waiter);
  if (waiter.grows && demand.growing == nullptr) {
    refuse_all(waiter, {ended_refusal(grants_, log_, *waiter.grows)});
    return true;
  }
  if (waiter.calls.empty()) {
    schedule_pass(now < rejoin_deadline_ ? rejoin_deadline_ : kNever);
    return now >= rejoin_deadline_;
  }
  const bool shrinks = demand.min_bytes == 0 && waiter.grows;
  Decision decision = shrinks ? Decision{} : decide(snapshot_, rule_, demand);
  const bool put_off = awaits_sample(waiter, decision, now);
  if (shrinks || (decision.granted() && !put_off)) {
    // Once a write has failed, the rest of the pass tries no other.
    const Status granted =
        store_failure_ && !shrinks ? *store_failure_ : grant(waiter, decision, now);
    if (granted) {
      return true;
    }
    store_failure_ = granted.error();
    decision = unstorable(granted.error());
    schedule_pass(now + kStoreRetry);
  } else if (waiter.request.refuse_deadlock && decision.waiting_can_help &&
             waits_for_itself(snapshot_, waiter, true)) {
    decision = {.reason = RefusalReason::kWouldDeadlock, .waiting_can_help = false};
  }
  refuse_calls_that_cannot_wait(waiter, decision, put_off, now);
  return waiter.calls.empty();
}

void Scheduler::refuse_calls_that_cannot_wait(Waiter& waiter, const Decision& decision,
                                              bool put_off, Instant now) {
  for (std::size_t i = 0; i < waiter.calls.size();) {
    const Waiter::Call call = waiter.calls[i];
    if (call.deadline > now && decision.waiting_can_help && (call.waits || put_off)) {
      schedule_pass(call.deadline);
      ++i;
      continue;
    }
    DetailedRefusal refusal = explain(snapshot_, queue_, waiter, decision, now);
    if (call.waits && decision.waiting_can_help) {
      refusal.reason = RefusalReason::kWaitElapsed;
      refusal.message = cat("the wait is over, and ", refusal.message);
    } else if (decision.waiting_can_help && !waiter.waits()) {
      add_would_recall(grants_, planner_.would_recall(waiter), refusal);
    }
    queue_.remove_call(waiter, call.id);
    listener_.refused(call.id, waiter.request, refusal);
  }
}

// Whether the waiter's answer is put off for a sample, which this then asks for.
bool Scheduler::awaits_sample(Waiter& waiter, const Decision& decision, Instant now) {
  Instant& better_by = waiter.better_answer_by;
  better_by = decision.gains_from_sample ? std::min(better_by, now + kBetterAnswerTimeout) : kNever;
  const Instant first_deadline =
      std::ranges::min(waiter.calls, {}, &Waiter::Call::deadline).deadline;
  const bool may_improve = decision.gains_from_sample && std::min(better_by, first_deadline) > now;
  schedule_pass(may_improve ? better_by : kNever);
  waiter.awaits_sample =
      decision.needs_sample || (may_improve && (decision.granted() || !waiter.waits()));
  if (!decision.needs_sample && !may_improve) {
    return false;
  }
  for (const auto& device : snapshot_.devices) {
    if (device->open() && device->suits(waiter.request) && device->account.needs_new_sample()) {
      listener_.wants_sample(*device);
    }
  }
  return true;
}

Status Scheduler::grant(Waiter& waiter, const Decision& decision, Instant now) {
  const Request& request = waiter.request;
  Grant draft = grants_.draft(request, waiter.rank(), decision.devices, decision.bytes, now,
                              decision.predecessor);
  const Grant* made = &draft;
  if (!request.dry_run) {
    GPUADMIT_ASSIGN(made, waiter.grows ? grants_.resize(*waiter.grows, request.min_bytes)
                                       : grants_.open(std::move(draft), decision.predecessor));
    note_change();
    turns_.note_grant(waiter, decision.devices, grants_.next_id());
    // Ask before the held-back bytes get in the way, so that the next request need not wait.
    for (const Device* device : decision.devices) {
      if (device->account.needs_new_sample() && device->account.mostly_held_back()) {
        listener_.wants_sample(*device);
      }
    }
  }
  const bool is_alone = waiter.calls.size() == 1 && !waiter.grows;
  while (!waiter.calls.empty()) {
    const Waiter::Call call = waiter.calls.front();
    const bool was_queued = queue_.remove_call(waiter, call.id);
    listener_.granted(call.id, *made, was_queued && call.waits && is_alone);
  }
  return Done{};
}

void Scheduler::refuse_all(Waiter& waiter, const DetailedRefusal& refusal) {
  while (!waiter.calls.empty()) {
    const CallId call = waiter.calls.front().id;
    queue_.remove_call(waiter, call);
    listener_.refused(call, waiter.request, refusal);
  }
}

void Scheduler::remove(const Waiter& waiter) {
  const bool had_plan = waiter.plan.has_value();
  rule_.note_leaving(waiter);
  queue_.remove(waiter);
  if (planner_.note_leaving() || had_plan) {
    note_change();
  }
  // Its user's other requests, those to come included, no longer go behind it.
  schedule_pass(snapshot_.limits.fair_share ? kAtOnce : kNever);
}

void Scheduler::dismiss(Arrival arrival, const Refusal& refusal) {
  Waiter& waiter = *queue_.by_arrival().at(arrival);
  refuse_all(waiter, {refusal});
  remove(waiter);
  schedule_pass(kAtOnce);
}

void Scheduler::cancel(CallId call) {
  if (Waiter* waiter = queue_.find(call)) {
    queue_.remove_call(*waiter, call);
    if (waiter->calls.empty()) {
      remove(*waiter);
    }
    schedule_pass(kAtOnce);
  }
}

void Scheduler::process_exited(ProcessId process) {
  while (Waiter* waiter = queue_.find(process)) {
    dismiss(waiter->arrival, {RefusalReason::kGrantEnded, false,
                              cat("process ", process.pid, " exited while its request waited")});
  }
}

void Scheduler::restore(Waiter waiter) {
  waiter.turn = 0;  // the next pass gives it one
  if (waiter.plan) {
    waiter.plan->yields = recalled_for(grants_, waiter.arrival);
  }
  queue_.restore(std::move(waiter));
  note_change();
}

void Scheduler::put_back(Waiter waiter) {
  give_arrival(waiter);
  queue_.add(std::move(waiter));
  note_change();
}

void Scheduler::let_rejoin(Instant now) {
  rejoin_deadline_ = now + kRejoinGrace;
  schedule_pass(kAtOnce);
}

void Scheduler::close() {
  closed_ = true;
  for (auto& [rank, waiter] : queue_.all()) {
    refuse_all(waiter, {closing_refusal()});
  }
}

void Scheduler::postpone_deadlines(Duration by) {
  rejoin_deadline_ = postponed(rejoin_deadline_, by);
  for (auto& [rank, waiter] : queue_.all()) {
    waiter.hold.began += by;
    waiter.better_answer_by = postponed(waiter.better_answer_by, by);
    for (Waiter::Call& call : waiter.calls) {
      call.deadline += call.waits ? Duration::zero() : by;
    }
  }
}

}  // namespace gpuadmit::core
