// The auditor's bookkeeping. judgement.cc says what is right.
#include "tests/core/simulation/auditor.h"

#include <algorithm>

namespace audit {
namespace {

constexpr Time kRejoinGrace = 10'000;
constexpr Time kSampleTimeout = 2000;
constexpr Time kTenYears = Time{3650} * 24 * 3600 * 1000;

template <class Value>
std::optional<Value> take(std::map<Id, Value>& from, Id key) {
  const auto node = from.extract(key);
  return node.empty() ? std::nullopt : std::optional(node.mapped());
}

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
  for (const auto& [call, resize] : resizes_) {
    calls.push_back(call);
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
    if (grants_.contains(known->second)) {
      owed_grants_[call] = known->second;
    } else {
      owed_refusals_[call] = Reason::kEnded;
    }
    return;
  }
  auto waiter = std::ranges::find_if(queue_, [&](const Waiter& one) {
    return ask.request_id != 0 && one.ask.request_id == ask.request_id;
  });
  if (waiter == queue_.end()) {
    waiter = queue_.insert(
        std::ranges::find_if(queue_,
                             [&](const Waiter& one) { return one.ask.priority < ask.priority; }),
        {ask, call, end_of_hold(0)});
    keep_to_adopted_gpus(waiter->ask);
  }
  const bool waits = wait > 0 && !ask.dry_run;
  waiter->calls.push_back({call, now_ + (waits ? wait : kSampleTimeout), waits});
  waiter->survives_restart = waiter->survives_restart || (waits && ask.request_id != 0);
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

void Auditor::hold_is(Id id, bool stepped_aside, std::uint32_t doublings) {
  const auto waiter = std::ranges::find(queue_, id, &Waiter::id);
  if (waiter == queue_.end() ||
      (waiter->stepped_aside == stepped_aside && waiter->doublings == doublings)) {
    return;
  }
  if (!waiter->stepped_aside) {
    require(now_ >= waiter->holds_until, "a waiter stepped aside early");
    waiter->stepped_aside = true;
    waiter->earlier = all_grants();
  }
  if (!stepped_aside) {
    require(may_hold_again(*waiter), "a waiter holds again that earlier grants still block");
    waiter->stepped_aside = false;
    waiter->holds_until = end_of_hold(++waiter->doublings);
    waiter->passers.clear();
  }
  require(waiter->doublings == doublings, "a hold is not twice as long as the one before");
}

void Auditor::resize(Id call, Id grant, Bytes bytes) {
  resizes_[call] = {grant, bytes, now_ + kSampleTimeout};
}

void Auditor::cancel(Id call) {
  if (resizes_.erase(call) == 0) {
    const auto waiter = waiter_of(call);
    std::erase_if(waiter->calls, [&](const Call& one) { return one.id == call; });
    if (waiter->calls.empty()) {
      queue_.erase(waiter);
    }
  }
}

void Auditor::dismiss(std::list<Waiter>::iterator waiter) {
  for (const Call& call : waiter->calls) {
    owed_refusals_[call.id] = Reason::kEnded;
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
      end(id, End::kExited);
    }
  }
  for (auto next = queue_.begin(); next != queue_.end();) {
    if (const auto waiter = next++; waiter->ask.process == process) {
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
  now_ = now;
  for (auto next = grants_.begin(); next != grants_.end();) {
    Grant& grant = (next++)->second;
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
  now_ += length;
  rejoin_deadline_ += length;
  for (auto& [id, grant] : grants_) {
    grant.gate_deadline += length;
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
  for (auto& [call, resize] : resizes_) {
    resize.deadline += length;
  }
}

void Auditor::close() {
  for (const Id call : open_calls()) {
    owed_refusals_[call] = Reason::kClosing;
  }
}

void Auditor::restart(Time now) {
  require(owed_refusals_.empty(), "a call was left unanswered at closing");
  now_ = now;
  rejoin_deadline_ = now + kRejoinGrace;
  resizes_.clear();
  queue_.remove_if([](const Waiter& waiter) { return !waiter.survives_restart; });
  for (Waiter& waiter : queue_) {
    waiter.calls.clear();
  }
  for (Book& book : books_) {
    book.restart();
  }
  for (const auto& [id, grant] : grants_) {
    if (!grant.shown.overdue) {
      renew(id);
    }
  }
}

bool Auditor::granted(Id call, const Shown& grant, const std::vector<std::uint32_t>& lanes) {
  if (const std::optional<Id> owed = take(owed_grants_, call)) {
    require(grant.id == *owed, "a request id was granted twice");
    return false;
  }
  if (const std::optional<Resize> resize = take(resizes_, call)) {
    return resized(*resize, grant);
  }
  const auto waiter = waiter_of(call);
  judge_grant(waiter, grant);
  const bool is_real = !waiter->ask.dry_run;
  if (is_real) {
    open(waiter, grant, lanes);
  }
  for (const Call& other : waiter->calls) {
    if (other.id != call) {
      owed_grants_[other.id] = grant.id;
    }
  }
  queue_.erase(waiter);
  return is_real;
}

void Auditor::open(std::list<Waiter>::iterator waiter, const Shown& shown,
                   const std::vector<std::uint32_t>& lanes) {
  require(shown.id > last_grant_, "a grant id is not larger than the one before");
  require(!disk_is_full, "a grant was made that could not be stored");
  last_grant_ = shown.id;
  const Ask& ask = waiter->ask;
  Charge charge = addition_of(ask, shown.bytes, shown.gpus).charge;
  charge.grant = shown.id;
  charge.holder = ask.process == 0 ? shown.id : ask.process;
  for (std::size_t gpu = 0; gpu < books_.size(); ++gpu) {
    if (has(shown.gpus, gpu)) {
      charge.lane = lanes[gpu];
      require(charge.lane == books_[gpu].lowest_free_lane(), "a lane is not the lowest free one");
      books_[gpu].admit(charge, ask.adopt);
    }
  }
  const Gate gate = ask.gate_timeout > 0 ? Gate::kWaiting : Gate::kNone;
  grants_[shown.id] = {{shown.id, shown.bytes, shown.gpus, gate}, ask, charge.holder};
  renew(shown.id);
  if (ask.request_id != 0) {
    grant_of_request_[ask.request_id] = shown.id;
  }
  std::for_each(queue_.begin(), waiter, [&](Waiter& ahead) { ahead.passers.push_back(shown.id); });
}

bool Auditor::resized(const Resize& resize, const Shown& shown) {
  require(grants_.contains(resize.grant), "a grant that has ended was resized");
  require(shown.id == resize.grant && shown.bytes == resize.bytes, "a resize gave another size");
  Grant& grant = grants_.at(resize.grant);
  const Bytes before = grant.shown.bytes;
  const bool grows = resize.bytes > before;
  require(!grows || (!obstacle(resize, false) && !disk_is_full), "a grant grew against the rules");
  for (std::size_t gpu = 0; gpu < books_.size(); ++gpu) {
    if (has(shown.gpus, gpu) && grows) {
      books_[gpu].admit({shown.id, grant.holder, resize.bytes - before}, false);
    } else if (has(shown.gpus, gpu) && resize.bytes < before) {
      books_[gpu].shrink(shown.id, before - resize.bytes);
    }
  }
  grant.shown.bytes = resize.bytes;
  return grows;
}

void Auditor::refused(Id call, Reason reason, bool waiting_can_help) {
  if (const std::optional<Reason> owed = take(owed_refusals_, call)) {
    require(reason == *owed, "a refusal hides that its grant or the daemon has gone");
  } else if (const std::optional<Resize> resize = take(resizes_, call)) {
    const std::optional<Reason> right = obstacle(*resize, resize->deadline > now_);
    const bool is_full = queue_.size() + resizes_.size() >= 2 * bounds_.waiters;
    // The ledger hopes for more from a sample than the auditor insists on, so it may get further.
    require(reason == right || (right == Reason::kMemory && reason == Reason::kQueuedAhead) ||
                (disk_is_full && reason == Reason::kUnavailable) ||
                (is_full && reason == Reason::kQueueFull),
            right ? "a growth was refused for the wrong reason"
                  : "a resize was refused that the rules allow");
  } else {
    const auto waiter = waiter_of(call);
    judge_refusal(waiter, *std::ranges::find(waiter->calls, call, &Call::id), reason,
                  waiting_can_help);
    cancel(call);
  }
}

void Auditor::ended(Id grant, End why) {
  require(take(owed_ends_, grant) == why, "a grant ended without the cause that it names");
}

void Auditor::left_the_queue(Id request_id) {
  queue_.remove_if([&](const Waiter& waiter) {
    const bool leaves = waiter.ask.request_id == request_id;
    require(!leaves || (waiter.calls.empty() && now_ >= rejoin_deadline_),
            "a waiter lost its place");
    return leaves;
  });
}

void Auditor::move_gates() {
  GpuSet taken = 0;
  for (const auto& [id, grant] : grants_) {
    taken |= grant.shown.gate == Gate::kStarting ? grant.shown.gpus : 0;
  }
  for (auto& [id, grant] : grants_) {
    if (grant.shown.gate != Gate::kWaiting) {
      continue;
    }
    if ((taken & grant.shown.gpus) == 0) {
      grant.shown.gate = Gate::kStarting;
      grant.gate_deadline = now_ + grant.ask.gate_timeout;
    }
    taken |= grant.shown.gpus;
  }
}

}  // namespace audit
