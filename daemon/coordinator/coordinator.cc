#include "daemon/coordinator/coordinator.h"

#include "core/base/check.h"
#include "version.h"

namespace gpuadmit::daemon {
namespace {

constexpr int kMostTasksPerCommit = 32;
constexpr Duration kStopPatience = std::chrono::seconds(1);

Error stopping() { return failure(ErrorCode::kNoDaemon, "the daemon is stopping"); }

}  // namespace

Coordinator::Coordinator(Loop& loop, const Settings& settings, const probe::Environment& stand_ins,
                         store::Store& store, const store::State& stored)
    : loop_(loop),
      settings_(settings),
      store_(store),
      journal_(store, ledger_, stored.last_event, settings.most_events),
      relay_(ledger_, store, journal_, outbox_),
      ledger_(settings.limits, stored.daemon.backend_generation + 1, relay_),
      fleet_(loop, settings, stand_ins, ledger_, store, journal_),
      processes_(loop, [this](core::ProcessId process) { process_exited(process); }),
      reports_(settings, !stand_ins.empty(), ledger_, fleet_, store, outbox_),
      tick_timer_(loop.timer([this] { tick(); })),
      deadline_timer_(loop.timer([this] { ledger_.advance(now()); })) {
  loop.after_each_task([this] {
    if (!may_settle_later()) {
      settle();
    }
  });
}

void Coordinator::start(store::State stored, std::function<void(const Status&)> on_ready) {
  if (const Status recovered = recover(std::move(stored)); !recovered) {
    on_ready(recovered);
    return;
  }
  on_ready_ = std::move(on_ready);
  tick_timer_->wake_by(now() + settings_.sample_interval);
}

Status Coordinator::recover(store::State stored) {
  store::DaemonState daemon = stored.daemon;
  ++daemon.backend_generation;
  daemon.boot_id = os::read_boot_id();
  const std::string& last_boot = stored.daemon.boot_id;
  const bool rebooted =
      !last_boot.empty() && !daemon.boot_id.empty() && last_boot != daemon.boot_id;
  journal_.note(v1::Event::STARTED, LogLevel::kInfo, "",
                cat("gpuadmitd ", kVersion, " started, with backend generation ",
                    daemon.backend_generation, rebooted ? ", after a reboot" : ""));
  fleet_.restore(stored, daemon);
  for (core::EndedGrant& ended : stored.ended) {
    ledger_.restore(std::move(ended));
  }
  for (core::Grant& grant : stored.grants) {
    ledger_.restore(std::move(grant));
  }
  for (const Fleet::Slot* slot : fleet_.slots()) {
    ledger_.restore(slot->id,
                    rebooted ? std::vector<core::Attribution>() : stored.attributions[slot->key]);
  }
  for (core::Waiter& waiter : stored.waiters) {
    if (rebooted) {
      store_.put(store::erasure_of(waiter));
    } else {
      ledger_.restore(std::move(waiter));
    }
  }
  while (rebooted && !ledger_.grants().empty()) {
    ledger_.end(ledger_.grants().begin()->first, {EndReason::kRebooted}, now());
  }
  // The probe starts up while the processes are looked at.
  fleet_.start();

  for (const core::ProcessId& process : watched_processes()) {
    const Status watched = rebooted ? Error{ErrorCode::kNotFound} : processes_.watch(process);
    if (!watched && watched.error().code != ErrorCode::kNotFound) {
      return prefixed("cannot watch the holders", watched.error());
    }
    if (!watched) {
      process_exited(process);
    }
  }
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
  // Its memory goes only now, even if it released its grant earlier.
  fleet_.want_all_samples();
}

void Coordinator::tick() {
  tick_timer_->wake_by(now() + settings_.sample_interval);
  fleet_.tick();
  processes_.keep_only(watched_processes());
  if (ready_) {
    journal_.tidy();
  }
}

bool Coordinator::become_ready() {
  if (!on_ready_) {
    return false;
  }
  if (const auto& reason = fleet_.reason_to_stop()) {
    std::exchange(on_ready_, nullptr)(*reason);
    return false;
  }
  if (!fleet_.settled()) {
    return false;
  }
  ready_ = true;
  fleet_.begin_serving();
  for (const std::string& warning : fleet_.warnings()) {
    log_warning(warning);
  }
  ledger_.restart_clocks(now());
  journal_.commit();
  publish_records();
  std::exchange(on_ready_, nullptr)(Done{});
  return true;
}

void Coordinator::publish_records() {
  if (fleet_.take_records_changed()) {
    RecordBoard::Records published{fleet_.names()};
    for (const Fleet::Slot* slot : fleet_.slots()) {
      published.records.push_back(slot->record);
    }
    board_.publish(std::move(published));
  }
}

// Tasks that arrive together share a commit. A grant that may yet be abandoned goes out first, or
// a repeat of its request could be told of it too.
bool Coordinator::may_settle_later() {
  const bool may = loop_.has_more_tasks() && ++unsettled_tasks_ < kMostTasksPerCommit &&
                   !outbox_.has_sole_copy();
  unsettled_tasks_ = may ? unsettled_tasks_ : 0;
  return may;
}

void Coordinator::settle() {
  for (bool again = ready_ || become_ready(); again;) {
    fleet_.save_attributions();
    journal_.commit();
    publish_records();
    relay_.tell_watchers();
    const std::vector<core::GrantId> abandoned = outbox_.flush();
    for (const core::GrantId id : abandoned) {
      ledger_.end(id, {EndReason::kAbandoned}, now());
    }
    again = !abandoned.empty();
  }
  for (const core::DeviceId& id : relay_.take_wanted_samples()) {
    fleet_.want_sample(id);
  }
  fleet_.send_samples();
  if (ready_) {
    for (const auto& deadline : {ledger_.next_deadline(), outbox_.next_deadline()}) {
      if (deadline) {
        deadline_timer_->wake_by(*deadline);
      }
    }
  }
  if (on_stopped_ && (fleet_.probes().empty() || now() >= stop_deadline_)) {
    std::exchange(on_stopped_, nullptr)();
  } else if (on_stopped_) {
    deadline_timer_->wake_by(stop_deadline_);
  }
}

void Coordinator::serve(CallPtr call, std::function<Status(const CallPtr&)> handler) {
  loop_.dispatch([this, call = std::move(call), handler = std::move(handler)] {
    if (Status status = handler(call); !status || !call->on_cancel) {
      outbox_.send(call, std::move(status));
    }
    if (closed_) {
      close();
    }
  });
}

void Coordinator::cancel(CallPtr call) {
  loop_.dispatch([this, call = std::move(call)] {
    if (const auto on_cancel = std::exchange(call->on_cancel, nullptr)) {
      on_cancel();
    }
    outbox_.send(call, failure(ErrorCode::kCancelled, "the caller has gone"));
  });
}

void Coordinator::close() {
  closed_ = true;
  on_ready_ = nullptr;
  ledger_.close(now());
  relay_.fail_watchers(stopping());
  outbox_.fail_postponed(stopping());
}

void Coordinator::stop(Loop::Task on_stopped) {
  fleet_.stop();
  if (ready_) {
    journal_.tidy();
  }
  on_stopped_ = std::move(on_stopped);
  stop_deadline_ = now() + kStopPatience;
}

}  // namespace gpuadmit::daemon
