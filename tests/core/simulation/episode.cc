#include "tests/core/simulation/episode.h"

namespace gpuadmit::simulation {
namespace {

constexpr std::uint64_t kStepsPerEpisode = 2000;
constexpr std::size_t kMostProcesses = 14;
constexpr audit::Time kLongWait = 1'000'000'000;

}  // namespace

Episode::Episode(std::uint64_t seed, Tally& tally) : random_(seed), tally_(tally) {
  for (Rig::Probe& probe : rig_.probes) {
    probe.lists_sizes = !one_in(10);
  }
}

// Often on the very edge of what a GPU has, which is where mistakes are.
Bytes Episode::some_size() {
  const std::size_t gpu = some_gpu();
  const Bytes grantable = records_[gpu].resource_profile.grantable_bytes;
  switch (below(12)) {
    case 0:
      return grantable + below(2);
    case 1:
    case 2: {
      const Bytes available =
          core::Ledger::status(*rig_.ledger().devices()[gpu], 0).available_bytes;
      return std::max<Bytes>(1, available + below(2));
    }
    default:
      return 1 + below(grantable >> below(5));
  }
}

Id Episode::some_process() {
  const auto& all = machine_.processes();
  return all.empty() ? machine_.spawn(0)
                     : std::next(all.begin(), few(static_cast<std::uint32_t>(all.size())))->first;
}

// Or 0 where there is none.
Id Episode::some_grant() {
  const auto& all = rig_.ledger().grants();
  return all.empty()
             ? 0
             : static_cast<Id>(
                   std::next(all.begin(), few(static_cast<std::uint32_t>(all.size())))->first);
}

audit::Ask Episode::make_ask() {
  const auto gpus = static_cast<std::uint32_t>(records_.size());
  audit::Ask ask{.user = few(3),
                 .process = one_in(8) ? 0 : some_process(),
                 .least = some_size(),
                 .named = one_in(3) ? few(1U << gpus) : 0,
                 .capability = one_in(10) ? 9U : 0U,
                 .gpus = one_in(4) ? 1 + few(gpus) : 1,
                 .processes = one_in(8) ? few(4) : few(2),
                 .streams = one_in(5) ? 1 + few(6) : 1,
                 .priority = one_in(4) ? static_cast<std::int32_t>(few(3)) - 1 : 0,
                 .pack = one_in(4),
                 .dry_run = one_in(20),
                 .gate_timeout = one_in(3) ? some_time(10'000) : 0};
  ask.adopt = ask.process != 0 && one_in(4);
  ask.ancestors = ask.process == 0 ? audit::Lineage{} : machine_.lineage(ask.process);
  ask.encloses = ask.process != 0 && one_in(2);
  ask.refuses_deadlock = one_in(4);
  ask.most = ask.least + (one_in(4) ? some_size() : 0);
  ask.ttl = ask.process == 0 || one_in(8) ? some_time(10'000) : 0;
  ask.request_id = !ask.dry_run && one_in(2) ? asked_.size() + 1 : 0;
  if (has_recalls_) {
    make_recallable(ask);
  }
  return ask;
}

void Episode::ask() {
  const audit::Ask ask = make_ask();
  if (ask.request_id != 0) {
    asked_.push_back(ask);
  }
  rig_.ask(ask, one_in(2) ? 0 : one_in(4) ? kLongWait : some_time(5000));
}

void Episode::ask_again() {
  if (asked_.empty()) {
    return;
  }
  const audit::Ask ask =
      asked_[asked_.size() - 1 - below(std::min<std::size_t>(asked_.size(), 12))];
  const bool is_known = rig_.auditor.knows(ask.request_id);
  if (one_in(8)) {
    rig_.withdraw(ask);
  } else if (is_known && one_in(8)) {
    rig_.ask_with_other_parameters(ask);
  } else if (is_known || ask.process == 0 || machine_.processes().contains(ask.process)) {
    rig_.ask(ask, one_in(4) ? 0 : some_time(20'000));
  }
}

void Episode::give_up() {
  if (const std::vector<Id> calls = rig_.auditor.open_calls(); !calls.empty()) {
    rig_.cancel(calls[below(calls.size())]);
  }
}

void Episode::release() {
  const Id grant = some_grant();
  if (one_in(4)) {
    rig_.leave(grant);
  } else {
    rig_.end(grant, one_in(10) ? audit::End::kAbandoned : audit::End::kReleased);
  }
  if (!one_in(4)) {
    free_all_but_granted();
  }
}

void Episode::resize() {
  const Id id = some_grant();
  const core::Grant* grant = rig_.ledger().grant(core::GrantId{id});
  const Bytes bytes = grant == nullptr ? 1 : grant->bytes;
  const audit::Time wait = one_in(2) ? 0 : one_in(4) ? kLongWait : some_time(20'000);
  for (const auto& [rank, waiter] : rig_.ledger().queue()) {
    if (waiter.grows == core::GrantId{id} && !one_in(4)) {
      return rig_.resize(id, waiter.request.min_bytes, wait);
    }
  }
  rig_.resize(id, one_in(2) ? 1 + below(bytes) : bytes + some_size(), wait);
}

void Episode::tend() {
  if (const Id grant = some_grant(); grant != 0 && one_in(2)) {
    rig_.renew(grant);
  } else if (grant != 0) {
    rig_.mark_ready(grant);
  }
}

void Episode::spawn() {
  if (machine_.processes().size() < kMostProcesses) {
    machine_.spawn(one_in(2) ? 0 : some_process());
  }
}

void Episode::kill() { rig_.kill(some_process()); }

// A worker allocates within its grants, and often to their last byte.
void Episode::work() {
  Id process = some_process();
  if (const core::Grant* grant = rig_.ledger().grant(core::GrantId{some_grant()});
      grant != nullptr && grant->request.process && !one_in(3)) {
    // The rig gives each process its id for a start time.
    process = grant->request.process->start_ticks;
    if (machine_.processes().size() < kMostProcesses && one_in(4)) {
      process = machine_.spawn(process);
    }
  }
  for (std::size_t gpu = 0; gpu < records_.size(); ++gpu) {
    const audit::Book& book = rig_.auditor.book(gpu);
    if (const Bytes room = machine_.room(process, gpu, book); room > 0) {
      const Bytes bytes = one_in(2) ? room : 1 + below(room);
      tally_["allocations within a grant that strangers made fail"] +=
          bytes > machine_.free(gpu) ? 1U : 0U;
      machine_.allocate(process, gpu, bytes, book);
      ++tally_["allocations within a grant"];
    }
  }
}

void Episode::intrude() {
  const std::size_t gpu = some_gpu();
  const Bytes bytes = some_size();
  if (one_in(4)) {
    machine_.set_hidden(gpu, one_in(2) ? 0 : bytes);
  } else {
    machine_.allocate(some_process(), gpu, bytes, rig_.auditor.book(gpu));
  }
}

void Episode::tidy() {
  const Id process = some_process();
  const std::size_t gpu = some_gpu();
  const Bytes bytes = machine_.processes().at(process).bytes[gpu];
  machine_.give_back(process, gpu, one_in(2) ? bytes : below(bytes + 1));
}

void Episode::free_all_but_granted() {
  for (std::size_t gpu = 0; gpu < records_.size(); ++gpu) {
    for (const audit::Listed& listed : machine_.list(gpu)) {
      if (rig_.auditor.book(gpu).holder_of(listed) == 0) {
        machine_.give_back(listed.process, gpu, listed.bytes);
      }
    }
  }
}

// Anything can happen between a sample's beginning, its reading and its delivery.
void Episode::probe() {
  const std::size_t gpu = some_gpu();
  bool delivered = rig_.probe(gpu);
  while (!delivered && !one_in(3)) {
    delivered = rig_.probe(gpu);
  }
  if (const Health health = rig_.health(gpu);
      delivered && health != Health::kHealthy && (health == Health::kUnknown || one_in(3))) {
    rig_.check();
    rig_.set_health(gpu, Health::kHealthy);
  }
}

void Episode::pass_time() { rig_.pass(some_time(one_in(20) ? 10'000 : 300)); }

void Episode::stall() { rig_.stall(some_time(10'000)); }

// Several things end before the ledger next looks at its queue.
void Episode::batch() {
  for (std::uint32_t left = 2 + few(4); left > 0; --left) {
    if (one_in(2)) {
      release();
    } else if (one_in(2)) {
      give_up();
    } else {
      probe();
    }
  }
}

void Episode::break_something() {
  const std::size_t gpu = some_gpu();
  switch (below(5)) {
    case 0:
      return rig_.set_health(gpu, Health::kFaulted);
    case 1:
      return rig_.set_health(gpu, Health::kDraining);
    case 2:
      return rig_.set_health(gpu, Health::kUnknown);
    case 3:
      return rig_.reset(gpu);
    default:
      rig_.auditor.disk_is_full = true;
  }
}

void Episode::mend_disk() {
  rig_.auditor.disk_is_full = false;
  rig_.pass(core::kStoreRetry.count());
  rig_.check();
}

void Episode::restart() {
  const Id dying = one_in(2) ? some_process() : 0;
  const audit::Time downtime = some_time(5000);
  rig_.restart(one_in(2), downtime, dying);
  ++tally_["restarts"];
}

void Episode::run() {
  std::vector<Event> events = {{"a request", 300, &Episode::ask},
                               {"a repeated request id", 50, &Episode::ask_again},
                               {"a cancellation", 20, &Episode::give_up},
                               {"a release", 130, &Episode::release},
                               {"a resize", 80, &Episode::resize},
                               {"a renewal or readiness", 50, &Episode::tend},
                               {"a new process", 60, &Episode::spawn},
                               {"a death", 35, &Episode::kill},
                               {"an allocation within a grant", 350, &Episode::work},
                               {"an allocation by a stranger", 25, &Episode::intrude},
                               {"memory being freed", 70, &Episode::tidy},
                               {"a sample", 400, &Episode::probe},
                               {"time passing", 150, &Episode::pass_time},
                               {"a stall", 5, &Episode::stall},
                               {"a batch", 20, &Episode::batch},
                               {"a fault", 10, &Episode::break_something},
                               {"a restart", 3, &Episode::restart}};
  if (has_recalls_) {
    events.insert(events.end(), {{"idleness", 120, &Episode::fall_idle},
                                 {"an answer to a recall", 60, &Episode::answer_a_recall},
                                 {"a recall that is ignored", 60, &Episode::ignore_a_recall},
                                 {"a successor", 30, &Episode::come_back}});
  }
  if (has_time_limits_) {
    events.push_back({"a request to stop", 10, &Episode::ask_to_stop});
  }
  if (has_fair_share_) {
    rig_.set_fair_share(true);
    events.insert(events.end(), {{"fair share going on or off", 4, &Episode::switch_fair_share},
                                 {"days passing", 4, &Episode::pass_days}});
  }
  // Each episode has its own mix, so that some have late samples, or no strangers, or a long queue.
  std::vector<const Event*> urn;
  for (const Event& event : events) {
    urn.insert(urn.end(), (event.weight * 4) >> below(4), &event);
  }
  while (steps_ < kStepsPerEpisode) {
    const Event& event = *urn[below(urn.size())];
    ++steps_;
    doing_ = event.name;
    (this->*event.happen)();
    rig_.check();
    if (rig_.auditor.disk_is_full && one_in(10)) {
      mend_disk();
    }
  }
  doing_ = "the calm after the last step";
  calm_down();
  doing_ = "holders that always requeue";
  requeue_for_ever();
  doing_ = "servers that never exit";
  keep_servers();
  doing_ = "jobs that all end";
  run_jobs();
  doing_ = "the end of everything";
  empty_out();
  if (has_fair_share_) {
    doing_ = "ever new users";
    crowd_out();
    empty_out();
  }
}

}  // namespace gpuadmit::simulation
