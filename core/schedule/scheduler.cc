#include "core/schedule/scheduler.h"

#include "core/base/check.h"
#include "core/schedule/blockers.h"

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

Status Scheduler::acquire(CallId call, Request request, Duration wait, Instant now) {
  if (request.dry_run) {
    wait = {};
    request.request_id.clear();
  }
  if (const RequestLog::Entry* entry = log_.find(request.asker_uid(), request.request_id);
      entry != nullptr && !closed_) {
    return repeat(*entry, request, make_call(call, wait, now));
  }
  if (request.adopt) {
    keep_to_adopted_devices(snapshot_.devices, request);
  }
  arrive({.request = std::move(request), .calls = {make_call(call, wait, now)}}, now);
  return Done{};
}

void Scheduler::resize(CallId call, GrantId id, Bytes bytes, Instant now) {
  Waiter waiter{.grows = id, .calls = {make_call(call, {}, now)}};
  if (const Grant* grant = grants_.find(id)) {
    Request& request = waiter.request = grant->request;
    request.min_bytes = request.max_bytes = bytes;
    request.request_id.clear();
    request.devices.clear();
    for (const GrantDevice& part : grant->devices) {
      request.devices.push_back(part.device);
    }
  }
  arrive(std::move(waiter), now);
}

Status Scheduler::repeat(const RequestLog::Entry& entry, const Request& request,
                         const Waiter::Call& call) {
  if (entry.fingerprint != request.fingerprint) {
    return invalid("request_id: ", quote(request.request_id),
                   " was first used with other parameters");
  }
  if (const GrantId* id = std::get_if<GrantId>(&entry.outcome)) {
    if (const Grant* live = grants_.find(*id)) {
      listener_.granted(call.id, *live, false);
    } else {
      listener_.refused(call.id, request, {ended_refusal(log_, *id)});
    }
    return Done{};
  }
  Waiter& waiter = queue_.all().at(std::get<Rank>(entry.outcome));
  if (waiter.calls.size() >= kMostCallsPerWaiter) {
    return failure(ErrorCode::kLimitReached, "request_id: ", kMostCallsPerWaiter,
                   " calls wait with this id already");
  }
  queue_.add_call(waiter, call);
  pass_by(kAtOnce);
  return Done{};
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
  waiter.arrival = Arrival{next_arrival_++};
  waiter.since = now;
  waiter.hold = {now, grants_.next_id()};
  if (try_waiter(waiter, now)) {
    return;
  }
  if (!has_room_for(waiter)) {
    const Decision full{.reason = RefusalReason::kQueueFull};
    refuse_all(waiter, explain(snapshot_, queue_, waiter, full, now));
    return;
  }
  pass_by(waiter.hold.end(snapshot_.limits.hold));
  rule_.note_arrival(queue_.add(std::move(waiter)));
}

// A request that needs only a sample may exceed the queue's limits up to twice over. Otherwise a
// full queue would get it refused although its memory is free.
bool Scheduler::has_room_for(const Waiter& waiter) const {
  const std::size_t factor = waiter.awaits_sample ? 2 : 1;
  return queue_.all().size() < factor * snapshot_.limits.waiters &&
         queue_.count_of(waiter.request.owner.uid) < factor * snapshot_.limits.waiters_per_user;
}

void Scheduler::note_change() {
  snapshot_.refresh();
  rule_.refresh();
  pass_by(kAtOnce);
}

// A grant calls for another pass: it can turn a waiter ahead into one that holds nobody back.
void Scheduler::serve(Instant now) {
  while (next_pass_ <= now) {
    next_pass_ = kNever;
    if (closed_) {
      return;
    }
    store_failure_.reset();
    update_holds(now);
    for (auto next = queue_.all().begin(); next != queue_.all().end();) {
      if (Waiter& waiter = (next++)->second; try_waiter(waiter, now)) {
        rule_.note_leaving(waiter);
        queue_.remove(waiter);
      }
    }
  }
}

void Scheduler::update_holds(Instant now) {
  rule_.refresh();
  for (auto& [rank, waiter] : queue_.all()) {
    if (const std::optional<Hold> hold = rule_.next_hold(waiter, now)) {
      queue_.set_hold(waiter, *hold);
    }
    if (!waiter.hold.stepped_aside) {
      pass_by(waiter.hold.end(snapshot_.limits.hold));
    }
  }
}

// Answers the calls that can be answered now. Returns whether the waiter is done.
bool Scheduler::try_waiter(Waiter& waiter, Instant now) {
  if (waiter.calls.empty()) {
    pass_by(now < rejoin_deadline_ ? rejoin_deadline_ : kNever);
    return now >= rejoin_deadline_;
  }
  const Demand demand = snapshot_.demand_of(waiter);
  if (waiter.grows && demand.growing == nullptr) {
    refuse_all(waiter, {ended_refusal(log_, *waiter.grows)});
    return true;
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
    pass_by(now + kStoreRetry);
  } else if (waiter.request.refuse_deadlock && decision.waiting_can_help &&
             waits_for_itself(snapshot_, waiter, true)) {
    decision = {.reason = RefusalReason::kWouldDeadlock, .waiting_can_help = false};
  }

  for (std::size_t i = 0; i < waiter.calls.size();) {
    const Waiter::Call call = waiter.calls[i];
    if (call.deadline > now && decision.waiting_can_help && (call.waits || put_off)) {
      pass_by(call.deadline);
      ++i;
      continue;
    }
    DetailedRefusal refusal = explain(snapshot_, queue_, waiter, decision, now);
    if (call.waits && decision.waiting_can_help) {
      refusal.reason = RefusalReason::kWaitElapsed;
      refusal.message = cat("the wait is over, and ", refusal.message);
    }
    queue_.remove_call(waiter, call.id);
    listener_.refused(call.id, waiter.request, refusal);
  }
  return waiter.calls.empty();
}

// Whether the waiter's answer is put off for a sample, which this then asks for.
bool Scheduler::awaits_sample(Waiter& waiter, const Decision& decision, Instant now) {
  Instant& better_by = waiter.better_answer_by;
  better_by = decision.gains_from_sample ? std::min(better_by, now + kBetterAnswerTimeout) : kNever;
  const Instant first_deadline =
      std::ranges::min(waiter.calls, {}, &Waiter::Call::deadline).deadline;
  const bool may_improve = decision.gains_from_sample && std::min(better_by, first_deadline) > now;
  pass_by(may_improve ? better_by : kNever);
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
  Grant draft = grants_.draft(request, waiter.arrival, decision.devices, decision.bytes, now);
  const Grant* made = &draft;
  if (!request.dry_run) {
    GPUADMIT_ASSIGN(made, waiter.grows ? grants_.resize(*waiter.grows, request.min_bytes)
                                       : grants_.open(std::move(draft)));
    note_change();
    // Ask before the held-back bytes get in the way, so that the next request need not wait.
    for (const Device* device : decision.devices) {
      if (device->account.needs_new_sample() && device->account.mostly_held_back()) {
        listener_.wants_sample(*device);
      }
    }
  }
  const bool is_alone = waiter.calls.size() == 1;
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

void Scheduler::leave(const Waiter& waiter) {
  rule_.note_leaving(waiter);
  queue_.remove(waiter);
  pass_by(kAtOnce);
}

void Scheduler::cancel(CallId call) {
  if (Waiter* waiter = queue_.find(call)) {
    queue_.remove_call(*waiter, call);
    if (waiter->calls.empty()) {
      leave(*waiter);
    }
  }
}

void Scheduler::withdraw(Rank rank) {
  Waiter& waiter = queue_.all().at(rank);
  refuse_all(waiter, {{RefusalReason::kGrantEnded, false, "the request was withdrawn"}});
  leave(waiter);
}

void Scheduler::process_exited(ProcessId process) {
  while (Waiter* waiter = queue_.find(process)) {
    refuse_all(*waiter, {{RefusalReason::kGrantEnded, false,
                          cat("process ", process.pid, " exited while its request waited")}});
    leave(*waiter);
  }
}

void Scheduler::restore(Waiter waiter) {
  queue_.restore(std::move(waiter));
  note_change();
}

void Scheduler::put_back(Waiter waiter) {
  queue_.add(std::move(waiter));
  note_change();
}

void Scheduler::let_rejoin(Instant now) {
  rejoin_deadline_ = now + kRejoinGrace;
  pass_by(kAtOnce);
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
