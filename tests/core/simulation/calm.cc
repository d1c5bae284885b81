// After the storm: the host must keep granting, and every waiter must be served.
#include "tests/core/simulation/episode.h"

namespace gpuadmit::simulation {
namespace {

// Far more than it takes to end every grant and serve every waiter, one in each round.
constexpr int kMostRounds = 2000;

}  // namespace

void Episode::sample_all() {
  for (std::size_t gpu = 0; gpu < records_.size(); ++gpu) {
    while (!rig_.probe(gpu)) {
    }
    rig_.check();
  }
}

void Episode::end_oldest() {
  if (const auto& grants = rig_.ledger().grants(); !grants.empty()) {
    rig_.end(static_cast<Id>(grants.begin()->first), audit::End::kReleased);
    rig_.check();
  }
  free_all_but_granted();
  sample_all();
}

// From a holder and a user of its own, behind every waiter.
void Episode::ask_for_a_job(Bytes bytes) {
  rig_.last_refusal.reset();
  rig_.ask({.user = 3, .least = bytes, .most = bytes, .priority = -3, .ttl = kForever.count()}, 0);
  rig_.check();
}

// Faults stop and strangers leave.
void Episode::calm_down() {
  mend_disk();
  free_all_but_granted();
  for (std::size_t gpu = 0; gpu < records_.size(); ++gpu) {
    machine_.set_hidden(gpu, 0);
  }
  sample_all();
  for (std::size_t gpu = 0; gpu < records_.size(); ++gpu) {
    rig_.set_health(gpu, Health::kHealthy);
    rig_.check();
  }
  // The places of waiters that never came back after a restart are given up.
  rig_.pass(core::kRejoinGrace.count());
  rig_.check();
  sample_all();
}

// No grant ends, and two requests for whole GPUs join the queue. In time nobody may be kept out.
void Episode::keep_servers() {
  if (bounds_.hold == 0) {
    return;
  }
  for (int i = 0; i < 2; ++i) {
    const std::size_t gpu = some_gpu();
    const Bytes all = records_[gpu].resource_profile.grantable_bytes;
    rig_.ask({.user = 3, .least = all, .most = all, .named = 1U << gpu, .ttl = kForever.count()},
             kForever.count());
    rig_.check();
  }
  const auto is_frozen = [&] {
    sample_all();
    ask_for_a_job(1);
    return rig_.last_refusal == RefusalReason::kQueuedAhead;
  };
  audit::Time waited = 0;
  for (audit::Time step = bounds_.hold; is_frozen(); step *= 2) {
    // Each holder that ignores a recall may keep a plan alive until it is late.
    audit::require(waited < (bounds_.hold << 16U) + (has_recalls_ ? 1'000'000 : 0),
                   "servers that never exit freeze the host");
    rig_.pass(step);
    rig_.check();
    waited += step;
  }
  tally_["frozen hosts that granted again"] += waited > 0 && !rig_.last_refusal ? 1 : 0;
}

// Grants end oldest first while new jobs keep coming, too slowly for a first hold to be enough.
void Episode::run_jobs() {
  const std::vector<Id> calls = rig_.auditor.open_calls();
  const auto waits = [&](Id call) {
    return std::ranges::count(rig_.auditor.open_calls(), call) > 0;
  };
  for (int round = 0; std::ranges::any_of(calls, waits); ++round) {
    audit::require(round < kMostRounds, "a waiter starves");
    ask_for_a_job(1 + below(16 * kGiB));
    rig_.pass(bounds_.hold);
    rig_.check();
    ask_for_a_job(1 + below(16 * kGiB));
    end_oldest();
  }
  tally_["waiters served among jobs that all end"] += calls.size();
}

void Episode::empty_out() {
  const core::Ledger& ledger = rig_.ledger();
  for (int round = 0; !ledger.grants().empty() || !ledger.queue().empty(); ++round) {
    audit::require(round < kMostRounds, "the queue never empties");
    end_oldest();
  }
  end_oldest();
  end_oldest();
  rig_.pass(60'000);
  rig_.check();
  audit::require(ledger.next_deadline() == core::kNever &&
                     ledger.next_time_limit() == core::kNever && ledger.processes().empty(),
                 "a deadline or a process has leaked");
  for (const auto& device : ledger.devices()) {
    const DeviceStatus status = core::Ledger::status(*device, 1);
    audit::require(status.available_bytes == status.grantable_bytes && status.uses.empty(),
                   "bytes have leaked");
  }
}

}  // namespace gpuadmit::simulation
