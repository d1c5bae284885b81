// The auditor's bookkeeping of events. judgement.cc says what is right.
#include "tests/core/simulation/auditor.h"

#include <algorithm>
#include <utility>

namespace audit {
namespace {

constexpr Time kRejoinGrace = 10'000;
constexpr Time kSampleTimeout = 2000;
constexpr Time kTenYears = Time{3650} * 24 * 3600 * 1000;

}  // namespace

Auditor::Auditor(const std::vector<Gpu>& gpus, const Bounds& bounds)
    : books_(gpus.begin(), gpus.end()), bounds_(bounds) {}

bool Auditor::knows(Id request_id) const {
  return request_id != 0 && (grant_of_request_.contains(request_id) ||
                             std::ranges::any_of(queue_, [&](const Waiter& one) {
                               return one.ask.request_id == request_id;
                             }));
}

std::vector<Id> Auditor::open_calls() const {
  std::vector<Id> calls;
  for (const Waiter& waiter : queue_) {
    for (const Call& call : waiter.calls) {
      calls.push_back(call.id);
    }
  }
  return calls;
}

std::list<Auditor::Waiter>::iterator Auditor::waiter_of(Id call) {
  const auto found = std::ranges::find_if(queue_, [&](const Waiter& one) {
    return std::ranges::count(one.calls, call, &Call::id) > 0;
  });
  require(found != queue_.end(), "a call was answered twice, or after it was cancelled");
  return found;
}

void Auditor::ask(Id call, const Ask& ask, Time wait) {
  if (const auto known = grant_of_request_.find(ask.request_id); known != grant_of_request_.end()) {
    if (grants_.contains(known->second) && !grants_.at(known->second).shown.lingers) {
      owed_grants_[call] = known->second;
    } else {
      owed_refusals_[call] = Reason::kEnded;
    }
    return;
  }
  const auto waiter = std::ranges::find_if(queue_, [&](const Waiter& one) {
    return ask.request_id != 0 && one.ask.request_id == ask.request_id;
  });
  if (waiter != queue_.end()) {
    add_call(waiter, call, ask.dry_run ? 0 : wait);
    return;
  }
  Ask own = ask;
  keep_to_adopted_gpus(own);
  for (const auto& [id, outer] : grants_) {
    if (outer.ask.encloses && outer.ask.preemptible && outer.ask.process != 0 &&
        std::ranges::count(ask.ancestors, outer.ask.process) > 0) {
      own.priority = std::min(own.priority, outer.ask.priority);
    }
  }
  Id order = call;
  // The episode requeues a grant only with the request that it had.
  if (const auto old = grants_.find(ask.requeues); old != grants_.end()) {
    const Grant& grant = old->second;
    const bool was_preempted =
        grant.recall ? grant.recall->preempts && !grant.must_end() : ask.preemptible && !grant.idle;
    order = was_preempted && own.priority == ask.priority ? grant.order : order;
    end(ask.requeues, End::kReleased);
  }
  own.spares_equals = ask.requeues != 0 && order == call;
  add_call(enqueue(call, own, order), call, ask.dry_run ? 0 : wait);
}

std::list<Auditor::Waiter>::iterator Auditor::enqueue(Id call, const Ask& ask, Id order) {
  // It gets its place with the turns, before anything is judged.
  return queue_.insert(queue_.end(), {ask, call, order, end_of_hold(0)});
}

void Auditor::add_call(std::list<Waiter>::iterator waiter, Id call, Time wait) const {
  const Ask& ask = waiter->ask;
  waiter->calls.push_back({call, now_ + (wait > 0 ? wait : kSampleTimeout), wait > 0});
  waiter->survives_restart =
      waiter->survives_restart || (wait > 0 && (ask.request_id != 0 || ask.grows != 0));
}

void Auditor::arrived() {
  for (Waiter& waiter : queue_) {
    require(!waiter.is_arriving || waiter.ask.grows == 0 || !waiter.waits() ||
                !is_deadlocked_growth(waiter),
            "two growths wait for each other's grants to end");
    // A plan from just before its arrival did not have to pass it.
    for (const Plan& plan : plans_) {
      const Place other = place_of(plan.waiter);
      if (waiter.is_arriving && other != queue_.end() &&
          other->ask.priority == waiter.ask.priority && waiter.turn < other->turn) {
        judged_plans_.push_back(plan);
      }
    }
    waiter.is_arriving = false;
  }
}

void Auditor::keep_to_adopted_gpus(Ask& ask) const {
  std::multimap<Bytes, GpuSet, std::greater<>> used;
  for (std::size_t gpu = 0; ask.adopt && gpu < books_.size(); ++gpu) {
    const auto bytes = books_[gpu].adoptable(ask.process);
    if (bytes && (ask.named == 0 || has(ask.named, gpu)) &&
        books_[gpu].gpu.capability >= ask.capability) {
      used.emplace(*bytes, 1U << gpu);
    }
  }
  GpuSet most_used = 0;
  for (const auto& [bytes, gpu] : used) {
    most_used |= count(most_used) < ask.gpus ? gpu : 0;
  }
  ask.named = count(most_used) == ask.gpus ? most_used : ask.named;
}

Time Auditor::end_of_hold(std::uint32_t doublings) const {
  return now_ + (bounds_.hold == 0 ? 10 * kTenYears : bounds_.hold << doublings);
}

void Auditor::resize(Id call, Id grant, Bytes bytes, Time wait) {
  const auto found = grants_.find(grant);
  if (found == grants_.end() || found->second.shown.lingers) {
    owed_refusals_[call] = Reason::kEnded;
    return;
  }
  const Grant& own = found->second;
  if (bytes > own.shown.bytes || (bytes == own.shown.bytes && wait > 0)) {
    set_idle(grant, std::nullopt);
  }
  const auto other = std::ranges::find_if(
      queue_, [&](const Waiter& one) { return one.ask.grows == grant && one.survives_restart; });
  if (other != queue_.end() && other->ask.least == bytes) {
    add_call(other, call, wait);
    return;
  }
  if (other != queue_.end()) {
    dismiss(other, Reason::kElapsed);
  }
  Ask ask = own.ask;
  ask.grows = grant;
  ask.least = ask.most = bytes;
  ask.named = own.shown.gpus;
  ask.request_id = 0;
  ask.adopt = ask.refuses_deadlock = ask.spares_equals = false;
  add_call(enqueue(call, ask, call), call, wait);
}

void Auditor::cancel(Id call) {
  const auto waiter = waiter_of(call);
  std::erase_if(waiter->calls, [&](const Call& one) { return one.id == call; });
  if (waiter->calls.empty()) {
    queue_.erase(waiter);
  }
}

void Auditor::dismiss(std::list<Waiter>::iterator waiter, Reason reason) {
  for (const Call& call : waiter->calls) {
    owed_refusals_[call.id] = reason;
  }
  queue_.erase(waiter);
}

void Auditor::withdraw(Id request_id) {
  const auto waiter = std::ranges::find_if(
      queue_, [&](const Waiter& one) { return one.ask.request_id == request_id; });
  if (waiter != queue_.end()) {
    dismiss(waiter);
  }
}

void Auditor::end(Id grant, End why) {
  if (const std::optional<Grant> gone = take(grants_, grant)) {
    note_yield(*gone);
    for (std::size_t gpu = 0; gpu < books_.size(); ++gpu) {
      if (has(gone->shown.gpus, gpu)) {
        books_[gpu].end(grant);
      }
    }
    if (why == End::kAbandoned) {
      grant_of_request_.erase(gone->ask.request_id);
    }
    owed_ends_[grant] = why;
  }
}

void Auditor::note_yield(const Grant& grant) {
  for (std::size_t gpu = 0; gpu < books_.size() && grant.recall && !grant.shown.late; ++gpu) {
    for (const Id process : books_[gpu].processes_of(grant.holder)) {
      if (has(grant.shown.gpus, gpu)) {
        freeing_.push_back({gpu, process, books_[gpu].overrun(grant.holder), grant.late_at});
      }
    }
  }
}

void Auditor::leave(Id grant, End why) {
  const auto found = grants_.find(grant);
  if (found == grants_.end() || found->second.shown.lingers) {
    return;
  }
  Grant& own = found->second;
  if (own.ask.linger == 0 || own.recall) {
    end(grant, why);
    return;
  }
  for (std::size_t gpu = 0; gpu < books_.size(); ++gpu) {
    if (has(own.shown.gpus, gpu)) {
      books_[gpu].linger(grant);
    }
  }
  own.holder = grant;
  own.ask.process = 0;
  own.ask.ttl = 0;
  own.lease_deadline.reset();
  own.lingers_until = now_ + own.ask.linger;
  own.shown.lingers = true;
  own.shown.overdue = false;
  own.shown.gate = Gate::kNone;
  set_idle(grant, own.idle);
}

void Auditor::set_idle(Id grant, std::optional<Idle> idle) {
  Grant& own = grants_.at(grant);
  if (idle && (idle->keep == 0 || own.shown.lingers)) {
    idle = Idle{0, true, idle->worth};
  }
  own.idle = idle;
  own.shown.idle = idle.has_value();
}

void Auditor::renew(Id grant) {
  if (Grant& own = grants_.at(grant); own.ask.ttl > 0) {
    own.lease_deadline = now_ + own.ask.ttl;
    own.shown.overdue = false;
  }
}

void Auditor::mark_ready(Id grant) {
  Gate& gate = grants_.at(grant).shown.gate;
  gate = gate == Gate::kNone ? gate : Gate::kReady;
}

void Auditor::process_exited(Id process) {
  for (const auto& [id, grant] : std::map(grants_)) {
    if (grant.ask.process == process) {
      leave(id, End::kExited);
    }
  }
  for (auto next = queue_.begin(); next != queue_.end();) {
    if (const auto waiter = next++; waiter->ask.process == process && waiter->ask.grows == 0) {
      dismiss(waiter);
    }
  }
}

void Auditor::revoke(std::size_t gpu, End why) {
  for (const auto& [id, grant] : std::map(grants_)) {
    if (has(grant.shown.gpus, gpu)) {
      end(id, why);
    }
  }
}

void Auditor::set_time(Time now) {
  move_clock(now);
  std::erase_if(freeing_, [&](const Freeing& one) { return one.until <= now; });
  for (auto next = grants_.begin(); next != grants_.end();) {
    Grant& grant = (next++)->second;
    grant.shown.late = grant.shown.late || (grant.recall && grant.late_at <= now);
    if (grant.shown.lingers && grant.lingers_until <= now) {
      end(grant.shown.id, End::kExited);
      continue;
    }
    if (grant.shown.gate == Gate::kStarting && grant.gate_deadline <= now) {
      grant.shown.gate = Gate::kTimedOut;
    }
    if (grant.lease_deadline && *grant.lease_deadline <= now) {
      grant.shown.overdue = true;
      if (grant.ask.process == 0) {
        end(grant.shown.id, End::kExpired);
      }
    }
  }
}

void Auditor::stall(Time length) {
  move_clock(now_ + length);
  rejoin_deadline_ += length;
  for (auto& [id, grant] : grants_) {
    grant.gate_deadline += length;
    grant.lingers_until += length;
    grant.late_at += length;
    if (grant.lease_deadline) {
      *grant.lease_deadline += length;
    }
  }
  for (Waiter& waiter : queue_) {
    waiter.holds_until += length;
    for (Call& call : waiter.calls) {
      call.deadline += call.waits ? 0 : length;
    }
  }
  for (Freeing& one : freeing_) {
    one.until += length;
  }
}

void Auditor::close() {
  for (const Id call : open_calls()) {
    owed_refusals_[call] = Reason::kClosing;
  }
}

void Auditor::restart(Time now) {
  require(owed_refusals_.empty(), "a call was left unanswered at closing");
  forget_small_shares();
  move_clock(now);
  rejoin_deadline_ = now + kRejoinGrace;
  queue_.remove_if([](const Waiter& waiter) { return !waiter.survives_restart; });
  for (Waiter& waiter : queue_) {
    waiter.calls.clear();
  }
  for (Book& book : books_) {
    book.restart();
  }
  freeing_.clear();
}

void Auditor::serving_again() {
  for (auto& [id, grant] : grants_) {
    grant.lingers_until = now_ + grant.ask.linger;
    grant.late_at = std::max(now_, grant.recall.value_or(Recall{}).deadline) + kLateAfter;
    if (!grant.shown.overdue) {
      renew(id);
    }
  }
}

}  // namespace audit
