// What the ledger tells the rig, which stores it and passes it on to the auditor.
#include "core/base/check.h"
#include "tests/core/simulation/rig.h"

namespace gpuadmit::simulation {

using audit::require;

namespace {

audit::Time ms_of(core::Instant instant) {
  return std::chrono::floor<Duration>(instant.time_since_epoch()).count();
}

}  // namespace

audit::Shown shown(const core::Grant& grant) {
  audit::GpuSet gpus = 0;
  for (const core::GrantDevice& part : grant.devices) {
    gpus |= 1U << part.ordinal;
  }
  return {static_cast<Id>(grant.id),
          grant.bytes,
          gpus,
          grant.lingers() ? audit::Gate::kNone : static_cast<audit::Gate>(grant.state),
          grant.overdue(),
          grant.lingers(),
          grant.idle.has_value(),
          grant.recall.has_value(),
          grant.late()};
}

std::map<Id, double> Rig::turns() const {
  std::map<Id, double> all;
  for (const auto& [rank, waiter] : ledger_->queue()) {
    all[first_calls_.at(rank.arrival)] = rank.turn;
  }
  return all;
}

void Rig::report_holds() {
  auditor.turns_are(turns());
  std::map<core::Rank, audit::Plan> plans;
  for (const auto& [rank, waiter] : ledger_->queue()) {
    const Id id = first_calls_.at(rank.arrival);
    auditor.hold_is(id, waiter.hold.stepped_aside, waiter.hold.doublings);
    if (const auto& plan = waiter.plan) {
      audit::Plan& told = plans[{rank.priority, core::Arrival{plan->number}}] = {id, plan->number};
      for (const core::DeviceId& gpu : plan->devices) {
        told.gpus |= 1U << std::stoul(gpu);
      }
      for (const core::Yield& yield : plan->yields) {
        told.yields[static_cast<Id>(yield.grant)] = yield.keep_bytes;
        tally_["plans seen to count on a grant that must end"] +=
            auditor.must_end(static_cast<Id>(yield.grant)) ? 1 : 0;
      }
    }
  }
  std::vector<audit::Plan> in_order;
  in_order.reserve(plans.size());
  for (const auto& [place, plan] : plans) {
    in_order.push_back(plan);
  }
  auditor.plans_are(std::move(in_order));
}

Status Rig::store(const core::Grant& grant, bool /*is_new*/) {
  if (auditor.disk_is_full) {
    return failure(ErrorCode::kInternal, "the disk is full");
  }
  grants_[grant.id] = grant;
  return Done{};
}

void Rig::changed(const core::Grant& grant, core::Change change) {
  const auto id = static_cast<Id>(grant.id);
  tally_["late holders"] += change == core::Change::kLate ? 1 : 0;
  if (const auto& recall = grant.recall; change == core::Change::kRecalled && grant.must_end()) {
    ++tally_[recall.value().cause == core::RecallCause::kAsked ? "grants asked to stop by a user"
                                                               : "time limits reached"];
    tally_["time limits that ended a lingering grant"] +=
        grant.lingers() && recall->cause == core::RecallCause::kTimeLimit ? 1 : 0;
    auditor.recalled_for_good(id, ms_of(recall->deadline));
  } else if (change == core::Change::kRecalled) {
    ++tally_[recall.value().preempts  ? "preemptions"
             : recall->keep_bytes > 0 ? "idle grants asked to shrink"
                                      : "idle grants asked to stop"];
    tally_["recalls for growth"] += recall->waiter.grant_id.empty() ? 0U : 1U;
    report_holds();
    auditor.recalled(id, {first_calls_.at(recall->waiter_arrival), recall->keep_bytes,
                          ms_of(recall->deadline), recall->preempts});
  } else if (change == core::Change::kRecallEnded &&
             grant.bytes > grants_.at(grant.id).recall.value().keep_bytes) {
    ++tally_["recalls withdrawn"];
    auditor.recall_ended(id);
  }
  if (!grant.ended()) {
    grants_.at(grant.id) = grant;
    return;
  }
  auditor.ended(id, static_cast<audit::End>(grant.end_cause.reason));
  const core::Request& request = grant.request;
  ended_.push_back(
      {grant.id, request.owner.uid, request.request_id, request.fingerprint, grant.end_cause});
  grants_.erase(grant.id);
}

void Rig::forgotten(core::GrantId /*id*/) {
  require(false, "a grant was forgotten far below the limit");
}

void Rig::queued(const core::Waiter& waiter) { (waiters_[waiter.arrival] = waiter).calls.clear(); }

void Rig::dequeued(const core::Waiter& waiter) {
  // Restored waiters have no turns before the first pass.
  if (!is_recovering_) {
    auditor.turns_are(turns());
  }
  auditor.left_the_queue(first_calls_.at(waiter.arrival));
  require(waiters_.erase(waiter.arrival) == 1, "a waiter left the store that was not in it");
}

void Rig::wants_sample(const core::Device& device) {
  probes[device.record->device_ordinal].wanted = true;
}

void Rig::granted(core::CallId call_id, const core::Grant& grant, bool abandon_if_unheard) {
  report_holds();
  std::vector<std::uint32_t> lanes(probes.size());
  std::vector<Bytes> allowances(probes.size());  // of an adopter's earlier grants
  for (const core::GrantDevice& part : grant.devices) {
    lanes[part.ordinal] = part.lane;
    if (const auto& process = grant.request.process;
        process && grant.request.adopt && grant.id > last_grant_) {
      allowances[part.ordinal] = auditor.book(part.ordinal).allowance(process->start_ticks);
    }
  }
  if (!auditor.granted(static_cast<Id>(call_id), shown(grant), lanes)) {
    return;
  }
  require(grants_.at(grant.id).bytes == grant.bytes, "a grant was answered before it was stored");
  for (const core::GrantDevice& part : grant.devices) {
    machine_.admitted(part.ordinal, probes[part.ordinal].taken_at_last_sample);
    machine_.adopted_beside(part.ordinal, allowances[part.ordinal]);
  }
  const core::Waiters& queue = ledger_->queue();
  ++tally_["grants and growths"];
  tally_["grants from the queue"] += abandon_if_unheard ? 1 : 0;
  tally_["grants past a waiter"] += !queue.empty() && queue.begin()->first < grant.rank() ? 1U : 0U;
  tally_["grants before an older waiter's turn"] +=
      std::ranges::any_of(queue,
                          [&](const auto& one) {
                            return one.first.priority == grant.request.priority &&
                                   one.first.arrival < grant.arrival && grant.rank() < one.first;
                          })
          ? 1
          : 0;
  tally_["grants from the front"] += grant.turn < 0 ? 1 : 0;
  tally_["grants on several GPUs"] += grant.devices.size() > 1 ? 1U : 0U;
  tally_["grants kept at the gate"] += grant.state == core::GrantState::kAtGate ? 1 : 0;
  tally_["successors"] += grant.origin && grant.id > last_grant_ ? 1U : 0U;
  last_grant_ = std::max(last_grant_, grant.id);
  tally_["grants beside a plan"] += std::ranges::any_of(queue,
                                                        [&](const auto& one) {
                                                          return one.second.plan &&
                                                                 !one.second.plan->yields.empty() &&
                                                                 one.first != grant.rank();
                                                        })
                                        ? 1
                                        : 0;
  const core::Hold first = queue.empty() ? core::Hold{} : queue.begin()->second.hold;
  tally_["grants while the first waiter had stepped aside"] += first.stepped_aside ? 1 : 0;
  tally_["grants while the first waiter held again"] += first.doublings > 0 ? 1 : 0;
}

void Rig::refused(core::CallId call_id, const core::Request& /*request*/,
                  const core::DetailedRefusal& refusal) {
  constexpr std::array<std::string_view, 12> kNames = {"INSUFFICIENT_MEMORY",
                                                       "NEVER_FITS",
                                                       "NO_FREE_ATTEMPT",
                                                       "NO_FREE_STREAMS",
                                                       "QUEUED_AHEAD",
                                                       "QUEUE_FULL",
                                                       "WAIT_ELAPSED",
                                                       "DEVICE_UNAVAILABLE",
                                                       "QUOTA",
                                                       "GRANT_ENDED",
                                                       "CLOSING",
                                                       "WOULD_DEADLOCK"};
  report_holds();
  for (std::size_t i = 0; i < kNames.size(); ++i) {
    tally_[kNames[i]] += static_cast<std::size_t>(refusal.reason) == i + 1 ? 1 : 0;
  }
  // A grant that must end may not grow, and no waiter is the cause of that.
  require(refusal.reason != RefusalReason::kQueuedAhead || refusal.waiter_ahead ||
              (auditor.grows_in_vain(static_cast<Id>(call_id)) && !refusal.waiting_can_help),
          "a refusal does not name the waiter ahead");
  last_refusal = refusal.reason;
  auditor.refused(static_cast<Id>(call_id), static_cast<audit::Reason>(refusal.reason),
                  refusal.waiting_can_help);
}

}  // namespace gpuadmit::simulation
