// The rig's daemon goes away, and a new one recovers what was stored.
#include "core/base/check.h"
#include "tests/core/simulation/rig.h"

namespace gpuadmit::simulation {

using audit::require;

std::set<core::GrantId> Rig::recalls_that_are_stored() const {
  std::set<core::GrantId> found;
  for (const auto& [id, grant] : ledger_->grants()) {
    if (grant.recall && waiters_.contains(grant.recall->waiter_arrival)) {
      found.insert(id);
    }
  }
  return found;
}

void Rig::restart(bool cleanly, audit::Time downtime, Id dying) {
  const std::set<core::GrantId> recalled = recalls_that_are_stored();
  if (cleanly) {
    auditor.close();
    ledger_->close();
  }
  const core::Instant stopped = now();
  const auto shares = ledger_->shares().all(stopped);
  now_ += downtime;
  auditor.restart(now_);
  is_recovering_ = true;
  start();
  for (const core::EndedGrant& ended : ended_) {
    ledger_->restore(ended);
  }
  for (const auto& [id, grant] : grants_) {
    ledger_->restore(grant);
  }
  for (std::size_t gpu = 0; gpu < probes.size(); ++gpu) {
    ledger_->restore(cat(gpu), attributions_[gpu].second);
    attributions_[gpu].first = 0;
    probes[gpu] = {probes[gpu].lists_sizes};
  }
  for (const auto& [arrival, waiter] : std::map(waiters_)) {
    auditor.restored_with(first_calls_.at(arrival), waiter.overtaken);
    ledger_->restore(waiter);
  }
  for (const auto& [uid, sum] : shares) {
    ledger_->shares().restore(uid, sum, stopped);
  }
  if (dying != 0) {
    kill(dying);
  }
  is_recovering_ = false;
  auditor.serving_again();
  ledger_->restart_clocks(now());
  pass(0);
  const bool time_is_up = auditor.apply_time_limits();
  check();
  require(dying != 0 || time_is_up || recalls_that_are_stored() == recalled,
          "a restart changed the recalls");
  tally_["recalls that survived a restart"] += recalls_that_are_stored().size();
}

}  // namespace gpuadmit::simulation
