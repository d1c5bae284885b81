#include "tests/core/simulation/rig.h"

#include "core/base/check.h"

namespace gpuadmit::simulation {
namespace {

using audit::require;

std::vector<audit::Gpu> facts_of(const std::vector<core::Record>& records) {
  std::vector<audit::Gpu> gpus;
  for (const core::Record& record : records) {
    const core::DeviceResourceProfile& profile = record.resource_profile;
    gpus.push_back({profile.grantable_bytes, profile.terms.driver_fixed_bytes,
                    profile.terms.driver_budget_per_mille,
                    record.backend_reserve_bytes + profile.host_floor_bytes,
                    record.memory_ownership.partition_bytes.has_value(), record.max_active_attempts,
                    record.stream_pool_size, record.facts.compute_capability.value().major});
  }
  return gpus;
}

std::optional<Duration> span(audit::Time time) {
  return time == 0 ? std::nullopt : std::optional(Duration(time));
}

}  // namespace

Rig::Rig(const std::vector<core::Record>& records, const audit::Bounds& bounds,
         audit::Machine& machine, Tally& tally)
    : auditor(facts_of(records), bounds),
      probes(records.size()),
      machine_(machine),
      tally_(tally),
      limits_{.waiters = static_cast<std::uint32_t>(bounds.waiters),
              .quota_bytes = {{0, bounds.quota_of_user_0}},
              .hold = span(bounds.hold).value_or(kForever)},
      attributions_(records.size()) {
  for (const core::Record& record : records) {
    records_.push_back(std::make_shared<const core::Record>(record));
  }
  start();
  ledger_->restart_clocks(now());
}

void Rig::start() {
  ledger_ = std::make_unique<core::Ledger>(limits_, ++backend_generation_,
                                           static_cast<core::LedgerListener&>(*this));
  for (std::size_t gpu = 0; gpu < records_.size(); ++gpu) {
    ledger_->set_record(cat(gpu), records_[gpu]);
  }
}

// A new process takes the lowest free pid, so pids are reused at once.
core::ProcessId Rig::identity(Id process) {
  std::uint32_t& pid = pids_[process];
  if (pid == 0) {
    std::set<std::uint32_t> used = {0};
    for (const auto& [id, other] : machine_.processes()) {
      used.insert(pids_[id]);
    }
    while (used.contains(pid)) {
      ++pid;
    }
  }
  return {pid, process};
}

core::Request Rig::request_of(const audit::Ask& ask) {
  core::Request request{
      .owner = {ask.user},
      .process = ask.process == 0 ? std::nullopt : std::optional(identity(ask.process)),
      .adopt = ask.adopt,
      .min_bytes = ask.least,
      .max_bytes = ask.most,
      .gpu_count = ask.gpus,
      .processes = ask.processes,
      .streams = ask.streams,
      .priority = ask.priority,
      .pack = ask.pack,
      .dry_run = ask.dry_run,
      .gate_timeout = span(ask.gate_timeout),
      .ttl = span(ask.ttl),
      .label = ask.label == 0 ? "" : cat(ask.label),
      .request_id = ask.request_id == 0 ? "" : cat(ask.request_id),
      .encloses_command = ask.encloses,
      .refuse_deadlock = ask.refuses_deadlock,
      .preemptible = ask.preemptible,
      .grace_ms = ask.grace,
      .linger_ms = static_cast<std::uint64_t>(ask.linger),
      .requeues = ask.requeues == 0 ? "" : core::format_grant_id(core::GrantId{ask.requeues}),
      .max_time_ms = ask.max_time == 0 ? std::nullopt : std::optional<std::uint64_t>(ask.max_time)};
  for (const Id ancestor : ask.ancestors) {
    if (ancestor != 0) {
      request.ancestors.push_back(identity(ancestor));
    }
  }
  if (ask.capability > 0) {
    request.min_capability = Capability{ask.capability, 0};
  }
  for (std::size_t gpu = 0; gpu < records_.size(); ++gpu) {
    if (audit::has(ask.named, gpu)) {
      request.devices.push_back(cat(gpu));
    }
  }
  return request;
}

void Rig::take_call(const std::function<Status(core::CallId)>& ask_ledger) {
  std::erase_if(first_calls_, [&](const auto& one) {
    return std::ranges::none_of(
        ledger_->queue(), [&](const auto& waiter) { return waiter.first.arrival == one.first; });
  });
  // A waiter at the front hides the turn that the next of its line will follow. After a pass the
  // auditor can tell it from its own sums.
  if (auditor.has_waiter_at_front()) {
    ledger_->set_limits(limits_);
  }
  // The one error that a sound request can meet is the bound on the calls of one waiter.
  if (const Status asked = ask_ledger(core::CallId{last_call_}); !asked) {
    require(asked.error().code == ErrorCode::kLimitReached, "a sound request met an error");
    auditor.cancel(last_call_);
  }
  for (const auto& [rank, waiter] : ledger_->queue()) {
    first_calls_.try_emplace(rank.arrival, last_call_);
  }
  report_holds();
  auditor.arrived();
}

void Rig::ask(const audit::Ask& ask, audit::Time wait) {
  auditor.ask(++last_call_, ask, wait);
  take_call([&](core::CallId call) {
    return ledger_->acquire(call, request_of(ask), Duration(wait), now());
  });
}

void Rig::ask_with_other_parameters(const audit::Ask& ask) {
  core::Request request = request_of(ask);
  ++request.fingerprint;
  require(!ledger_->acquire(core::CallId{++last_call_}, request, {}, now()),
          "a request id took other parameters");
}

void Rig::resize(Id grant, Bytes bytes, audit::Time wait) {
  auditor.resize(++last_call_, grant, bytes, wait);
  take_call([&](core::CallId call) {
    return ledger_->resize(call, core::GrantId{grant}, bytes, Duration(wait), now());
  });
}

void Rig::cancel(Id call) {
  auditor.cancel(call);
  ledger_->cancel(core::CallId{call});
}

void Rig::withdraw(const audit::Ask& ask) {
  auditor.withdraw(ask.request_id);
  if (const auto grant = ledger_->withdraw(ask.user, cat(ask.request_id))) {
    end(static_cast<Id>(*grant), audit::End::kReleased);
  }
}

void Rig::end(Id grant, audit::End why) {
  auditor.end(grant, why);
  ledger_->end(core::GrantId{grant}, {static_cast<EndReason>(why)});
}

void Rig::leave(Id grant) {
  auditor.leave(grant, audit::End::kReleased);
  ledger_->leave(core::GrantId{grant}, {EndReason::kReleased}, now());
}

void Rig::set_idle(Id grant, std::optional<audit::Idle> idle) {
  auditor.set_idle(grant, idle);
  ledger_->set_idle(core::GrantId{grant},
                    idle ? std::optional(core::Idle{idle->keep, idle->can_stop, 0.5 * idle->worth})
                         : std::nullopt);
}

void Rig::recall(Id grant) {
  auditor.recall_for_good(grant);
  ledger_->recall(core::GrantId{grant}, "root", now());
}

void Rig::set_fair_share(bool on) {
  auditor.set_fair_share(on);
  limits_.fair_share = on;
  ledger_->set_limits(limits_);
}

void Rig::renew(Id grant) {
  auditor.renew(grant);
  ledger_->renew(core::GrantId{grant}, std::nullopt, now());
}

void Rig::mark_ready(Id grant) {
  auditor.mark_ready(grant);
  ledger_->mark_ready(core::GrantId{grant});
}

void Rig::kill(Id process) {
  const core::ProcessId known_as = identity(process);
  machine_.exit(process);
  auditor.process_exited(process);
  ledger_->process_exited(known_as, now());
}

void Rig::pass(audit::Time time) {
  now_ += time;
  auditor.set_time(now_);
}

// The store is brought up to date, as the ledger does not write the deadlines that it has put off.
void Rig::stall(audit::Time length) {
  now_ += length;
  auditor.stall(length);
  ledger_->postpone_deadlines(Duration(length));
  grants_ = ledger_->grants();
  for (const auto& [rank, waiter] : ledger_->queue()) {
    if (waiter.stored) {
      queued(waiter);
    }
  }
}

void Rig::set_health(std::size_t gpu, Health health) {
  auditor.book(gpu).healthy = health == Health::kHealthy;
  if (health == Health::kFaulted) {
    auditor.revoke(gpu, audit::End::kFaulted);
  }
  ledger_->set_condition(cat(gpu), {health});
}

void Rig::reset(std::size_t gpu) {
  core::Record record = *records_[gpu];
  ++record.device_health_generation;
  records_[gpu] = std::make_shared<const core::Record>(record);
  auditor.revoke(gpu, audit::End::kReset);
  ledger_->set_record(cat(gpu), records_[gpu]);
}

bool Rig::probe(std::size_t gpu) {
  Probe& probe = probes[gpu];
  if (probe.serial == 0) {
    auditor.book(gpu).begin_sample();
    probe.serial = ledger_->begin_sample(cat(gpu));
    probe.wanted = false;
  } else if (!probe.free) {
    probe.free = machine_.free(gpu);
    probe.listed = machine_.list(gpu);
    probe.taken_at_reading = machine_.taken(gpu);
    for (const auto& [id, process] : machine_.processes()) {
      std::ignore = identity(id);
    }
  } else {
    deliver(gpu);
  }
  return probe.serial == 0;
}

void Rig::deliver(std::size_t gpu) {
  Probe& probe = probes[gpu];
  core::Sample sample{std::exchange(probe.serial, 0), std::exchange(probe.free, std::nullopt)};
  for (audit::Listed& listed : probe.listed) {
    listed.bytes = probe.lists_sizes ? listed.bytes : 0;
    sample.processes.push_back({.id = identity(listed.process), .bytes = listed.bytes});
    for (const Id ancestor : listed.ancestors) {
      if (ancestor != 0) {
        sample.processes.back().ancestors.push_back(identity(ancestor));
      }
    }
  }
  probe.taken_at_last_sample = probe.taken_at_reading;
  auditor.book(gpu).sample(sample.free_bytes.value(), probe.listed);
  ledger_->apply_sample(cat(gpu), sample);
  check_status(gpu);
}

void Rig::check() {
  // A successor can be over its time limit as soon as it is granted.
  do {
    auditor.apply_time_limits();
    ledger_->advance(now());
  } while (ledger_->next_time_limit() <= now());
  require(!auditor.apply_time_limits(), "a grant outlasts its time limit");
  require(ledger_->next_deadline() > now(), "the timer would spin");
  report_holds();
  std::vector<audit::Shown> all;
  all.reserve(ledger_->grants().size());
  for (const auto& [id, grant] : ledger_->grants()) {
    all.push_back(shown(grant));
  }
  auditor.check_state(all, ledger_->queue().size());
  auditor.check_turns(turns(), true);
  audit::GpuSet sampling = 0;
  for (std::size_t gpu = 0; gpu < probes.size(); ++gpu) {
    sampling |= probes[gpu].wanted || probes[gpu].serial != 0 ? 1U << gpu : 0;
    if (const core::ProcessTable& table = device(gpu).account.processes();
        table.revision() != attributions_[gpu].first) {
      attributions_[gpu] = {table.revision(), table.attributions()};
    }
  }
  auditor.check_nobody_is_kept_waiting(sampling);
  auditor.check_recalls();
}

void Rig::check_status(std::size_t gpu) {
  const DeviceStatus status = core::Ledger::status(device(gpu), 0);
  auditor.check_status(
      gpu,
      {status.granted_bytes, status.held_back_bytes, status.context_bytes, status.overrun_bytes,
       status.orphan_bytes, status.foreign_bytes, status.unallocated_bytes},
      status.available_bytes);
  const audit::Book& book = auditor.book(gpu);
  require(status.free_attempts + book.attempts() == book.gpu.attempts &&
              status.free_streams + book.streams() == book.gpu.streams,
          "an attempt or a stream has leaked");
  tally_["statuses with an orphan"] += status.orphan_bytes > 0 ? 1 : 0;
  tally_["statuses with an overrun"] += status.overrun_bytes > 0 ? 1 : 0;
  tally_["statuses limited by the device rule"] += status.limited_by_free ? 1 : 0;
}

}  // namespace gpuadmit::simulation
