// Requests and waiters. Every request is tried as a waiter, and is queued only if it must wait.
#include <algorithm>

#include "core/base/check.h"
#include "core/ledger.h"

namespace gpuadmit::core {
namespace {

constexpr std::size_t kMostCallsPerWaiter = 16;

bool waits(const Waiter& waiter) { return std::ranges::any_of(waiter.calls, &Waiter::Call::waits); }

}  // namespace

Status Ledger::acquire(CallId call_id, Request request, Duration wait, Instant now) {
  if (closed_) {
    listener_.refused(call_id, request, closing_refusal());
    return Done{};
  }
  if (request.dry_run) {
    wait = {};
    request.request_id.clear();
  }
  const Waiter::Call call{call_id, now + wait, wait > Duration::zero()};
  if (const RequestLog::Entry* entry = log_.find(request.owner.uid, request.request_id)) {
    return repeat(*entry, request, call, now);
  }
  Waiter waiter{.request = std::move(request),
                .arrival = Arrival{next_arrival_++},
                .first_later_grant = GrantId{next_grant_},
                .since = now,
                .calls = {call}};
  if (try_waiter(waiter, now)) {
    return Done{};
  }
  if (has_room_for(waiter)) {
    enqueue(std::move(waiter));
  } else {
    dismiss(waiter, explain(waiter.request, {.reason = RefusalReason::kQueueFull}));
  }
  return Done{};
}

Status Ledger::repeat(const RequestLog::Entry& entry, const Request& request,
                      const Waiter::Call& call, Instant now) {
  if (entry.fingerprint != request.fingerprint) {
    return invalid("request_id: ", quote(request.request_id),
                   " was first used with other parameters");
  }
  if (const GrantId* id = std::get_if<GrantId>(&entry.outcome)) {
    if (const Grant* live = grant(*id)) {
      listener_.granted(call.call_id, *live, false);
    } else {
      listener_.refused(call.call_id, request, ended_refusal(*id));
    }
    return Done{};
  }
  Waiter& waiter = queue_.at(std::get<Rank>(entry.outcome));
  if (waiter.calls.size() >= kMostCallsPerWaiter) {
    return failure(ErrorCode::kLimitReached, "request_id: ", kMostCallsPerWaiter,
                   " calls wait with this id already");
  }
  waiter.calls.push_back(call);
  calls_.emplace(call.call_id, waiter.rank());
  store_place(waiter);
  serve(now);
  return Done{};
}

// A request that is here only for a sample has room of its own, or a full queue would refuse it
// for held-back bytes.
bool Ledger::has_room_for(const Waiter& waiter) const {
  const auto is_below = [&](std::size_t factor) {
    return queue_.size() < factor * limits_.waiters &&
           quotas_.usage(waiter.request.owner.uid).waiters < factor * limits_.waiters_per_user;
  };
  if (is_below(1) || !is_below(2)) {
    return is_below(1);
  }
  const Verdict verdict = placement_.decide(waiter.request, waiter.rank(), GrantId{next_grant_});
  return !waits(waiter) || verdict.needs_sample || (verdict.granted() && waiter.patience);
}

// Answers the calls that can be answered now. Returns whether the waiter is done.
bool Ledger::try_waiter(Waiter& waiter, Instant now) {
  const auto wake_at = [&](Instant when) {
    queue_deadline_ = std::min(queue_deadline_.value_or(when), when);
  };
  if (waiter.calls.empty()) {
    if (now < rejoin_deadline_) {
      wake_at(rejoin_deadline_);
    }
    return now >= rejoin_deadline_;
  }

  const Request& request = waiter.request;
  Verdict verdict = placement_.decide(request, waiter.rank(), GrantId{next_grant_});
  if (verdict.waiting_can_help && grants_.size() >= limits_.grants) {
    verdict = {.reason = RefusalReason::kQuota,
               .detail = cat("the daemon has its limit of ", limits_.grants, " grants")};
  }
  if (!verdict.gains_from_sample) {
    waiter.patience.reset();
  } else if (!waiter.patience) {
    waiter.patience = now + kPatience;
  }
  if (const bool patient = waiter.patience > now; verdict.needs_sample || patient) {
    ask_for_samples(request);
    if (patient) {
      wake_at(*waiter.patience);
    }
    return false;
  }

  if (verdict.granted()) {
    const Grant preview = request.dry_run ? draft(waiter, verdict, now) : Grant{};
    const Result<const Grant*> grant =
        request.dry_run ? Result<const Grant*>(&preview) : open_grant(waiter, verdict, now);
    if (grant) {
      for (const Waiter::Call& call : waiter.calls) {
        const bool was_queued = calls_.erase(call.call_id) > 0;
        listener_.granted(call.call_id, **grant,
                          was_queued && call.waits && waiter.calls.size() == 1);
      }
      return true;
    }
    verdict = unstorable(grant.error());
  }

  std::erase_if(waiter.calls, [&](const Waiter::Call& call) {
    if (verdict.waiting_can_help && call.deadline > now) {
      wake_at(call.deadline);
      return false;
    }
    Refusal refusal = explain(request, verdict);
    if (call.waits && verdict.waiting_can_help) {
      refusal.reason = RefusalReason::kWaitElapsed;
      refusal.message = cat("the wait is over, and ", refusal.message);
    }
    calls_.erase(call.call_id);
    listener_.refused(call.call_id, request, refusal);
    return true;
  });
  return waiter.calls.empty();
}

void Ledger::enqueue(Waiter waiter) {
  const Rank rank = waiter.rank();
  for (const Waiter::Call& call : waiter.calls) {
    calls_.emplace(call.call_id, rank);
  }
  ++quotas_.of(waiter.request.owner.uid).waiters;
  log_.remember(waiter.request, rank);
  store_place(queue_.emplace(rank, std::move(waiter)).first->second);
}

// Only a request id lets a client find its place again after a restart.
void Ledger::store_place(Waiter& waiter) {
  if (!waiter.stored && waits(waiter) && !waiter.request.request_id.empty()) {
    waiter.stored = true;
    listener_.queued(waiter);
  }
}

Queue::iterator Ledger::dequeue(Queue::iterator place) {
  const Waiter& waiter = place->second;
  const Request& request = waiter.request;
  const RequestLog::Entry* entry = log_.find(request.owner.uid, request.request_id);
  if (entry != nullptr && std::holds_alternative<Rank>(entry->outcome)) {
    log_.forget(request);
  }
  --quotas_.of(request.owner.uid).waiters;
  if (waiter.stored) {
    listener_.dequeued(waiter);
  }
  return queue_.erase(place);
}

void Ledger::dismiss(const Waiter& waiter, const Refusal& refusal) {
  for (const Waiter::Call& call : waiter.calls) {
    calls_.erase(call.call_id);
    listener_.refused(call.call_id, waiter.request, refusal);
  }
}

void Ledger::restore(Waiter waiter) {
  // A crash can fall between the write of a grant and that of its leaving the queue.
  if (log_.find(waiter.request.owner.uid, waiter.request.request_id) != nullptr) {
    listener_.dequeued(waiter);
    return;
  }
  waiter.stored = true;
  enqueue(std::move(waiter));
}

void Ledger::cancel(CallId call_id, Instant now) {
  std::erase_if(growths_, [&](const Growth& growth) { return growth.call_id == call_id; });
  const auto found = calls_.find(call_id);
  if (found == calls_.end()) {
    return;
  }
  const auto place = queue_.find(found->second);
  calls_.erase(found);
  std::vector<Waiter::Call>& calls = place->second.calls;
  std::erase_if(calls, [&](const Waiter::Call& call) { return call.call_id == call_id; });
  if (calls.empty()) {
    dequeue(place);
    serve(now);
  }
}

std::optional<GrantId> Ledger::withdraw(std::uint32_t uid, const std::string& request_id,
                                        Instant now) {
  const RequestLog::Entry* entry = log_.find(uid, request_id);
  if (entry == nullptr) {
    return std::nullopt;
  }
  if (const GrantId* id = std::get_if<GrantId>(&entry->outcome)) {
    return *id;
  }
  const auto place = queue_.find(std::get<Rank>(entry->outcome));
  dismiss(place->second, {RefusalReason::kGrantEnded, false, "the request was withdrawn"});
  dequeue(place);
  serve(now);
  return std::nullopt;
}

void Ledger::ask_for_samples(const Request& request) {
  for (const auto& device : devices_) {
    if (device->open() && device->suits(request) && device->account.needs_new_sample()) {
      listener_.wants_sample(*device);
    }
  }
}

void Ledger::serve(Instant now) {
  std::erase_if(growths_, [&](const Growth& growth) { return try_resize(growth); });
  queue_deadline_.reset();
  for (auto place = queue_.begin(); place != queue_.end() && !closed_;) {
    place = try_waiter(place->second, now) ? dequeue(place) : std::next(place);
  }
  open_gates(now);
}

void Ledger::close(Instant now) {
  closed_ = true;
  for (auto& [rank, waiter] : queue_) {
    dismiss(waiter, closing_refusal());
    waiter.calls.clear();
  }
  serve(now);
}

}  // namespace gpuadmit::core
