// What an episode's holders offer, and what they do about recalls.
#include "tests/core/simulation/episode.h"

namespace gpuadmit::simulation {

void Episode::make_recallable(audit::Ask& ask) {
  ask.preemptible = one_in(3);
  ask.priority = ask.preemptible && !one_in(4) ? -1 - static_cast<int>(few(2)) : ask.priority;
  ask.grace = some_time(2000) - 1;
  ask.label = one_in(2) ? 1 + below(2) : 0;
  ask.linger = ask.label != 0 && ask.process != 0 && one_in(2) ? some_time(10'000) : 0;
  ask.max_time = has_time_limits_ && one_in(3) ? some_time(20'000) : 0;
}

void Episode::fall_idle() {
  const core::Grant* grant = rig_.ledger().grant(core::GrantId{some_grant()});
  if (grant == nullptr) {
    return;
  }
  const audit::Idle idle{one_in(3) ? 0 : below(grant->bytes + 1) >> below(4), one_in(2),
                         static_cast<int>(few(3))};
  rig_.set_idle(static_cast<Id>(grant->id), one_in(4) ? std::nullopt : std::optional(idle));
}

void Episode::obey(const core::Grant& grant, bool requeues) {
  const auto id = static_cast<Id>(grant.id);
  if (const Bytes keep = grant.recall.value().keep_bytes; keep > 0) {
    rig_.resize(id, keep, 0);
  } else if (requeues) {
    audit::Ask again = rig_.auditor.ask_of(id);
    again.requeues = id;
    again.request_id = 0;
    rig_.ask(again, kForever.count());
    ++tally_["requeued grants"];
  } else {
    rig_.leave(id);
  }
}

// Some free their memory first, some afterwards, and some want it back at once.
void Episode::answer_a_recall() {
  std::vector<const core::Grant*> recalled;
  for (const auto& [id, grant] : rig_.ledger().grants()) {
    if (grant.recall) {
      recalled.push_back(&grant);
    }
  }
  if (recalled.empty()) {
    return;
  }
  const core::Grant grant = *recalled[below(recalled.size())];
  const auto id = static_cast<Id>(grant.id);
  const Id process = grant.request.process ? grant.request.process->start_ticks : 0;
  if (one_in(6)) {
    return rig_.set_idle(id, std::nullopt);
  }
  if (process != 0 && one_in(6)) {
    return rig_.kill(process);
  }
  for (std::size_t gpu = 0; gpu < records_.size() && process != 0 && !one_in(4); ++gpu) {
    machine_.give_back(process, gpu, machine_.processes().at(process).bytes[gpu]);
  }
  obey(grant, one_in(2));
  if (grant.recall.value().keep_bytes > 0 && one_in(2)) {
    rig_.check();
    rig_.resize(id, grant.bytes, some_time(20'000));
  }
}

void Episode::ignore_a_recall() {
  const auto is_on_time = [](const auto& one) { return one.second.recall && !one.second.late(); };
  if (std::ranges::any_of(rig_.ledger().grants(), is_on_time)) {
    rig_.pass(10'000 + some_time(2000));
  }
}

void Episode::come_back() {
  for (const auto& [id, grant] : rig_.ledger().grants()) {
    if (grant.lingers() && !one_in(4)) {
      audit::Ask again = rig_.auditor.ask_of(static_cast<Id>(id));
      again.process = some_process();
      again.ancestors = machine_.lineage(again.process);
      again.request_id = again.requeues = 0;
      return rig_.ask(again, one_in(2) ? 0 : some_time(5000));
    }
  }
}

void Episode::ask_to_stop() {
  if (const Id grant = some_grant(); grant != 0) {
    rig_.recall(grant);
  }
}

// Every holder is idle as soon as it has its grant, obeys every recall, and asks again at once.
void Episode::requeue_for_ever() {
  constexpr int kMostRounds = 500;
  for (int round = 0; has_recalls_; ++round) {
    audit::require(round < kMostRounds, "grants recall each other for ever");
    for (const auto& [id, grant] : rig_.ledger().grants()) {
      rig_.set_idle(static_cast<Id>(id), audit::Idle{});
    }
    rig_.check();
    const auto& grants = rig_.ledger().grants();
    const auto recalled =
        std::ranges::find_if(grants, [](const auto& one) { return one.second.recall.has_value(); });
    if (recalled == grants.end()) {
      return;
    }
    obey(core::Grant(recalled->second), true);
    rig_.check();
    free_all_but_granted();
    sample_all();
  }
}

}  // namespace gpuadmit::simulation
