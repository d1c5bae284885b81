#include "daemon/coordinator/coordinator.h"

#include <algorithm>

#include "core/base/check.h"
#include "daemon/coordinator/cgroup_watch.h"
#include "version.h"

namespace gpuadmit::daemon {
namespace {

// While the ledger has deadlines the loop wakes this often, so a longer silence is a stall.
constexpr Duration kHeartbeat{100};
constexpr Duration kShortestStall{250};
constexpr Duration kProbeExitTimeout = std::chrono::seconds(1);

Error stopping() { return failure(ErrorCode::kNoDaemon, "the daemon is stopping"); }

}  // namespace

Coordinator::Coordinator(Loop& loop, Settings settings, const probe::Environment& stand_ins,
                         store::Store& store, const store::State& stored)
    : loop_(loop),
      settings_(std::move(settings)),
      store_(store),
      ledger_(settings_.read()->limits, stored.daemon.backend_generation + 1, *this),
      events_(settings_, store, ledger_, stored.last_event),
      sampler_(loop, settings_, stand_ins, ledger_, registry_, discovery_, health_),
      reports_(settings_, !stand_ins.empty(), ledger_, store, registry_, health_, sampler_, outbox_,
               usage_) {
  loop.after_each_batch([this] { end_batch(); });
}

Status Coordinator::store(const core::Grant& grant, bool is_new) {
  GPUADMIT_TRY(writer_.store_grant(
      grant, is_new ? std::nullopt : std::optional(ledger_.grant(grant.id)->bytes)));
  if (is_new) {
    events_.granted(grant);
    usage_.granted(grant);
  }
  return Done{};
}

void Coordinator::changed(const core::Grant& grant, core::Change change) {
  writer_.changed(grant, change);
  events_.changed(grant, change);
  watchers_.changed(grant, change);
  usage_.changed(grant, change);
  if (change == core::Change::kRecalled && calls_.observer != nullptr) {
    calls_.observer->recalled(grant.recall.value());
  } else if (change == core::Change::kLate && calls_.observer != nullptr) {
    calls_.observer->became_late();
  }
}

void Coordinator::noticed(const core::Device& device, const Use& use) {
  events_.noticed(device, use);
}

void Coordinator::granted(core::CallId call_id, const core::Grant& grant, bool abandon_if_unheard) {
  calls_.granted(call_id, grant, abandon_if_unheard);
}

void Coordinator::refused(core::CallId call_id, const core::Request& request,
                          const core::DetailedRefusal& refusal) {
  events_.refused(request, refusal);
  calls_.refused(call_id, refusal);
}

void Coordinator::start(store::State stored, std::function<void(const Status&)> on_ready) {
  if (const Status recovered = recover(std::move(stored)); !recovered) {
    on_ready(recovered);
    return;
  }
  on_ready_ = std::move(on_ready);
  tick_timer_->wake_by(now() + settings_.read()->sample_interval);
}

void Coordinator::swap_settings(Settings settings) {
  ledger_.set_limits(settings.limits);
  set_log_level(settings.log_level);
  settings_.swap(std::move(settings));
  registry_.apply_users();
  // By a shorter interval, the last samples may be too old.
  sampler_.want_all_samples();
  tick_timer_->wake_by(now() + settings_.read()->sample_interval);
}

Status Coordinator::recover(store::State stored) {
  store::DaemonState daemon = stored.daemon;
  ++daemon.backend_generation;
  daemon.boot_id = os::read_boot_id();
  const std::string& last_boot = stored.daemon.boot_id;
  const bool rebooted =
      !last_boot.empty() && !daemon.boot_id.empty() && last_boot != daemon.boot_id;
  events_.note(v1::Event::STARTED, LogLevel::kInfo, "",
               cat("gpuadmitd ", kVersion, " started, with backend generation ",
                   daemon.backend_generation, rebooted ? ", after a reboot" : ""));
  registry_.restore(stored, daemon);
  for (core::EndedGrant& ended : stored.ended) {
    ledger_.restore(std::move(ended));
  }
  for (const core::Grant& grant : stored.grants) {
    ledger_.restore(grant);
  }
  for (const Gpu* gpu : registry_.present()) {
    const store::Attributions whose =
        rebooted ? store::Attributions() : stored.attributions[gpu->key];
    ledger_.restore(gpu->id, whose.processes, whose.use_without_holders);
  }
  for (core::Waiter& waiter : stored.waiters) {
    if (rebooted) {
      store_.put(store::erasure_of(waiter));
    } else {
      ledger_.restore(std::move(waiter));
    }
  }
  // A crash can fall between the commit of a new generation and that of the endings it causes.
  const auto was_reset = [this](const core::GrantDevice& part) {
    return part.generation != ledger_.device(part.device)->record->device_health_generation;
  };
  for (const core::Grant& grant : stored.grants) {
    if (rebooted || std::ranges::any_of(grant.devices, was_reset)) {
      ledger_.end(grant.id, {rebooted ? EndReason::kRebooted : EndReason::kDeviceReset});
    }
  }
  // The probe starts up while the processes are looked at.
  sampler_.restart();

  for (const core::ProcessId& process : watched_processes()) {
    const Status watched = rebooted ? Error{ErrorCode::kNotFound} : processes_.watch(process);
    if (!watched && watched.error().code != ErrorCode::kNotFound) {
      return prefixed("cannot watch the holders", watched.error());
    }
    if (!watched) {
      process_exited(process);
    }
  }
  check_cgroups(ledger_);
  return Done{};
}

std::set<core::ProcessId> Coordinator::watched_processes() const {
  std::set<core::ProcessId> bound = ledger_.processes();
  bound.merge(maintenance_.resetters());
  return bound;
}

void Coordinator::process_exited(core::ProcessId process) {
  ledger_.process_exited(process, now());
  maintenance_.process_exited(process);
  // The driver frees its memory only now, even if it released its grant earlier.
  sampler_.want_all_samples();
}

void Coordinator::tick() {
  tick_timer_->wake_by(now() + settings_.read()->sample_interval);
  check_cgroups(ledger_);
  sampler_.tick();
  usage_.tick();
  processes_.keep_only(watched_processes());
  if (registry_.serving && !store_.checkpointing()) {
    writer_.commit_everything();
    events_.trim(1);
  }
}

bool Coordinator::become_ready() {
  if (!on_ready_ || (!registry_.reason_not_to_start && !sampler_.has_first_samples())) {
    return false;
  }
  Status ready = registry_.reason_not_to_start ? *registry_.reason_not_to_start : writer_.commit();
  if (ready) {
    registry_.serving = true;
    registry_.publish();
    for (const std::string& warning : settings_.read()->unmatched(registry_.names())) {
      log_warning(warning);
    }
    ledger_.restart_clocks(now());
    usage_.start(registry_.daemon_state().boot_id);
  } else if (!registry_.reason_not_to_start) {
    ready = prefixed("cannot store the generation of this start", ready.error());
  }
  std::exchange(on_ready_, nullptr)(ready);
  return registry_.serving;
}

void Coordinator::wake_by(std::optional<Instant> deadline) {
  if (deadline) {
    deadline_timer_->wake_by(*deadline);
  }
}

// Time in which the daemon could not answer counts against no lease, whether it was stopped, a
// write was slow or a checkpoint held up the commits. A checkpoint is made up for when it is over.
void Coordinator::make_up_for_stall() {
  const Instant present = now();
  if (store_.checkpointing() && last_heartbeat_ != core::kNever) {
    return;
  }
  if (present - kShortestStall > last_heartbeat_) {
    ledger_.postpone_deadlines(std::chrono::ceil<Duration>(present - last_heartbeat_));
  }
  last_heartbeat_ = ledger_.next_deadline() == core::kNever ? core::kNever : present;
}

void Coordinator::advance() {
  make_up_for_stall();
  const bool can_renew = !closed_ && !store_.checkpointing();
  can_renew ? ledger_.advance(now()) : ledger_.serve(now());
  // Again, so that a first deadline has its heartbeat before the commit can stall.
  make_up_for_stall();
  if (const Instant due = ledger_.next_deadline(); due != core::kNever) {
    wake_by(std::min(can_renew ? due : core::kNever, now() + kHeartbeat));
  }
  if (const Instant due = ledger_.next_time_limit(); due != core::kNever && can_renew) {
    wake_by(due);
  }
}

// During a checkpoint the changes and their answers wait, and the loop goes on with other work.
void Coordinator::end_batch() {
  if (registry_.serving || become_ready()) {
    advance();
    registry_.publish();
    const bool may_commit = closed_ || !store_.checkpointing();
    // A fault or a drain is rare, and worth storing before the status shows it.
    if (!may_commit || !store_.has_durable_rows()) {
      wake_by(outbox_.flush(Outbox::When::kBeforeCommit));
    }
    if (may_commit) {
      commit_and_answer();
    }
  }
  sampler_.send_samples();
  if (on_stopped_ && (sampler_.probes().empty() || now() >= stop_deadline_)) {
    std::exchange(on_stopped_, nullptr)();
  } else if (on_stopped_) {
    wake_by(stop_deadline_);
  }
}

// To undo or abandon a grant changes the ledger again, and may let a waiter in.
void Coordinator::commit_and_answer() {
  for (bool again = true; again;) {
    registry_.save_attributions();
    if (undo(writer_.commit_batch())) {
      advance();
      continue;
    }
    watchers_.send_updates();
    const std::set<core::GrantId> abandoned = calls_.send_granted();
    wake_by(outbox_.flush(Outbox::When::kAfterCommit));
    for (const core::GrantId id : abandoned) {
      ledger_.abandon(id, now());
    }
    again = !abandoned.empty();
    if (again) {
      advance();
    }
  }
  events_.end_batch();
  if (!closed_) {
    // The empty task ends a batch, which commits what has gathered in the meantime.
    store_.checkpoint_if_due([this] { loop_.post([] {}); });
  }
}

// Returns whether there was anything to undo. The calls go back to the ledger, which now knows that
// the store is failing: it refuses them, or lets them wait.
bool Coordinator::undo(const StateWriter::Unstored& unstored) {
  for (const auto& [id, old_bytes] : unstored) {
    const core::Grant* grant = ledger_.grant(id);
    auto calls = calls_.take_back(id);
    if (grant != nullptr && !old_bytes) {
      std::vector<core::Waiter::Call> waiting;
      for (const auto& [call, bytes] : std::exchange(calls, {})) {
        waiting.push_back(call);
      }
      ledger_.take_back(id, std::move(waiting), now());
    } else if (grant != nullptr && grant->bytes > *old_bytes) {
      std::ignore = ledger_.resize(PendingCalls::kNoCall, id, *old_bytes, {}, now());
    }
    events_.retract(id);
    for (const auto& [call, bytes] : calls) {
      const Duration left = std::chrono::ceil<Duration>(call.deadline - now());
      if (const Status asked =
              ledger_.resize(call.id, id, bytes, call.waits ? left : Duration{}, now());
          !asked) {
        calls_.refused(call.id, {{RefusalReason::kQueueFull, true, asked.error().message}});
      }
    }
  }
  return !unstored.empty();
}

void Coordinator::serve(CallPtr call, std::function<Status(const CallPtr&)> handler) {
  loop_.post([this, call = std::move(call), handler = std::move(handler)] {
    make_up_for_stall();
    outbox_.handle(call, handler);
    if (closed_) {
      close();
    }
  });
}

void Coordinator::cancel(CallPtr call) {
  loop_.post([this, call = std::move(call)] {
    if (const auto on_cancel = std::exchange(call->on_cancel, nullptr)) {
      on_cancel();
    }
    outbox_.send(call, failure(ErrorCode::kCancelled, "the caller has gone"),
                 Outbox::When::kBeforeCommit);
  });
}

void Coordinator::close() {
  closed_ = true;
  on_ready_ = nullptr;
  ledger_.close();
  watchers_.fail_all(stopping());
  outbox_.fail_postponed(stopping());
}

void Coordinator::stop(Loop::Task on_stopped) {
  sampler_.stop();
  if (registry_.serving) {
    writer_.commit_everything();
    usage_.flush();
  }
  on_stopped_ = std::move(on_stopped);
  stop_deadline_ = now() + kProbeExitTimeout;
}

}  // namespace gpuadmit::daemon
