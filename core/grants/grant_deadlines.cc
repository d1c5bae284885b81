// The part of GrantTable that time moves: leases, the gate, lingering, lateness and time limits.
#include <utility>

#include "core/base/text.h"
#include "core/grants/grant_table.h"

namespace gpuadmit::core {
namespace {

constexpr auto kDeadlines = {&Grant::lease_deadline, &Grant::state_deadline, &Grant::late_deadline};

}  // namespace

void GrantTable::set_deadline(Grant& grant, Instant Grant::*which, Instant to) {
  if (const Instant from = std::exchange(grant.*which, to); from != kNever) {
    deadlines_.erase(deadlines_.find({from, grant.id}));
  }
  if (to != kNever) {
    deadlines_.emplace(to, grant.id);
  }
}

void GrantTable::enter_deadlines(Grant& grant) {
  for (const auto which : kDeadlines) {
    set_deadline(grant, which, std::exchange(grant.*which, kNever));
  }
}

void GrantTable::renew(GrantId id, std::optional<Duration> ttl, Instant now) {
  Grant* grant = live(id);
  if (grant == nullptr || grant->lingers() || (!ttl && !grant->request.ttl)) {
    return;
  }
  const bool differs = grant->overdue() || (ttl && ttl != grant->request.ttl);
  grant->request.ttl = ttl ? ttl : grant->request.ttl;
  set_deadline(*grant, &Grant::lease_deadline, now + grant->request.ttl.value());
  if (differs) {
    listener_.changed(*grant, Change::kLease);
  }
}

bool GrantTable::advance(Instant now) {
  const std::size_t before = grants_.size();
  bool matters = yielding_.advance(now);
  while (next_time_limit() <= now) {
    const auto [due, id] = *time_limits_.begin();
    time_limits_.erase(time_limits_.begin());
    const auto length = std::chrono::ceil<Duration>(due - grants_.at(id).created);
    recall_to_end(id, RecallCause::kTimeLimit,
                  {.name = "its time limit of " + format_duration(length)}, now);
    matters = true;
  }
  while (!deadlines_.empty() && deadlines_.begin()->first <= now) {
    const auto [due, id] = *deadlines_.begin();
    Grant& grant = grants_.at(id);
    if (grant.late_deadline == due) {
      matters = true;
      set_deadline(grant, &Grant::late_deadline, kNever);
      listener_.changed(grant, Change::kLate);
    } else if (grant.lingers()) {
      end(id, {EndReason::kProcessExited, "no successor came"});
    } else if (grant.state_deadline == due) {
      transition(grant, GrantEvent::kGateTimedOut);
    } else if (const Request& bound = grant.request;
               bound.process || bound.cgroup_inode != 0 || !bound.pods.empty()) {
      // Its holder lives, so its bytes are still in use, whatever the lease says.
      set_deadline(grant, &Grant::lease_deadline, kNever);
      listener_.changed(grant, Change::kOverdue);
    } else {
      end(id, {EndReason::kLeaseExpired});
    }
  }
  for (Grant* grant : gate_.take_due()) {
    transition(*grant, GrantEvent::kGateOpened, now + grant->request.gate_timeout.value());
  }
  return matters || grants_.size() != before;
}

Instant GrantTable::next_deadline() const {
  return std::min(deadlines_.empty() ? kNever : deadlines_.begin()->first,
                  yielding_.next_deadline());
}

void GrantTable::postpone_deadlines(Duration by) {
  for (auto& [id, grant] : grants_) {
    for (const auto which : kDeadlines) {
      set_deadline(grant, which, postponed(grant.*which, by));
    }
  }
  yielding_.postpone_deadlines(by);
}

void GrantTable::restart_clocks(Instant now) {
  for (auto& [id, grant] : grants_) {
    if (!grant.overdue()) {
      renew(id, std::nullopt, now);
    }
    if (grant.lingers()) {
      set_deadline(grant, &Grant::state_deadline, now + clamp_span(grant.request.linger_ms));
    }
    if (grant.recall && !grant.late()) {
      set_deadline(grant, &Grant::late_deadline,
                   std::max(grant.recall->deadline, now) + kLateAfter);
    }
  }
}

}  // namespace gpuadmit::core
