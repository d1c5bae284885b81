// What a grant holds for a limited time: its lease, and the start gate.
#include <algorithm>
#include <utility>

#include "core/ledger.h"

namespace gpuadmit::core {
namespace {

bool share_a_device(const Grant& a, const Grant& b) {
  return std::ranges::find_first_of(a.devices, b.devices, {}, &GrantDevice::device,
                                    &GrantDevice::device) != a.devices.end();
}

}  // namespace

void Ledger::restart_clocks(Instant now) {
  for (auto& [id, grant] : grants_) {
    if (grant.request.ttl && !grant.overdue) {
      set_deadline(grant, &Grant::lease_deadline, now + *grant.request.ttl);
    }
  }
  rejoin_deadline_ = now + kRejoinGrace;
  serve(now);
}

void Ledger::renew(GrantId id, std::optional<Duration> ttl, Instant now) {
  const auto found = grants_.find(id);
  if (found == grants_.end()) {
    return;
  }
  Grant& grant = found->second;
  const bool differs = grant.overdue || (ttl && ttl != grant.request.ttl);
  grant.request.ttl = ttl ? ttl : grant.request.ttl;
  grant.overdue = false;
  if (grant.request.ttl) {
    set_deadline(grant, &Grant::lease_deadline, now + *grant.request.ttl);
  }
  if (differs) {
    listener_.changed(grant, Change::kLease);
  }
}

void Ledger::set_deadline(Grant& grant, std::optional<Instant> Grant::*which,
                          std::optional<Instant> to) {
  if (const std::optional<Instant> from = std::exchange(grant.*which, to)) {
    deadlines_.erase(deadlines_.find({*from, grant.id}));
  }
  if (to) {
    deadlines_.emplace(*to, grant.id);
  }
}

// Gates go in grant order, so an earlier grant that waits for one blocks it too.
bool Ledger::gates_are_free(const Grant& grant) const {
  return std::ranges::none_of(at_gate_, [&](GrantId id) {
    const Grant& other = grants_.at(id);
    return (id < grant.id || other.gate == Gate::kStarting) && share_a_device(grant, other);
  });
}

void Ledger::open_gates(Instant now) {
  for (const GrantId id : at_gate_) {
    Grant& grant = grants_.at(id);
    if (grant.gate == Gate::kWaiting && gates_are_free(grant)) {
      grant.gate = Gate::kStarting;
      set_deadline(grant, &Grant::gate_deadline, now + grant.request.gate_timeout.value());
      listener_.changed(grant, Change::kGate);
    }
  }
}

void Ledger::leave_gate(Grant& grant, Gate to) {
  grant.gate = to;
  set_deadline(grant, &Grant::gate_deadline, std::nullopt);
  at_gate_.erase(grant.id);
  listener_.changed(grant, Change::kGate);
}

void Ledger::mark_ready(GrantId id, Instant now) {
  const auto found = grants_.find(id);
  if (found != grants_.end() && found->second.gate != Gate::kNone &&
      found->second.gate != Gate::kReady) {
    leave_gate(found->second, Gate::kReady);
    open_gates(now);
  }
}

void Ledger::advance(Instant now) {
  while (!deadlines_.empty() && deadlines_.begin()->first <= now) {
    const auto [due, id] = *deadlines_.begin();
    Grant& grant = grants_.at(id);
    if (grant.gate_deadline == due) {
      leave_gate(grant, Gate::kTimedOut);
    } else if (grant.request.process) {
      // Its process lives, so its bytes are still in use, whatever the lease says.
      grant.overdue = true;
      set_deadline(grant, &Grant::lease_deadline, std::nullopt);
      listener_.changed(grant, Change::kOverdue);
    } else {
      finish(id, {EndReason::kLeaseExpired});
    }
  }
  serve(now);
}

std::optional<Instant> Ledger::next_deadline() const {
  if (deadlines_.empty()) {
    return queue_deadline_;
  }
  return std::min(deadlines_.begin()->first, queue_deadline_.value_or(Instant::max()));
}

}  // namespace gpuadmit::core
