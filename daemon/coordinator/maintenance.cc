#include "daemon/coordinator/maintenance.h"

#include "core/base/check.h"
#include "daemon/coordinator/reports.h"

namespace gpuadmit::daemon {
namespace {

constexpr Duration kDetachPatience = std::chrono::seconds(10);
// Initialising every GPU can take many seconds.
constexpr Duration kSamplePatience = std::chrono::seconds(50);

}  // namespace

Result<core::ProcessId> Maintenance::watch_caller(const Caller& caller) {
  if (!caller.process) {
    return failure(ErrorCode::kFailedPrecondition, "for_reset: the daemon cannot see the caller");
  }
  GPUADMIT_TRY(processes_.watch(caller.process->id));
  return caller.process->id;
}

void Maintenance::note(const Caller& caller, std::string_view what, const Fleet::Slot* slot) {
  journal_.note(v1::Event::ADMIN, LogLevel::kInfo, slot == nullptr ? "" : slot->id,
                cat(caller.owner.user, " ", what,
                    slot == nullptr ? "" : cat(" GPU ", slot->record->device_ordinal)));
}

Status Maintenance::report(const core::DeviceId& id, v1::DeviceStatus& out) const {
  if (const core::Device* device = ledger_.device(id)) {
    out = status_of(ledger_, *device);
  }
  return Done{};
}

Status Maintenance::report_all(google::protobuf::RepeatedPtrField<v1::DeviceStatus>& out) const {
  for (const auto& device : ledger_.devices()) {
    *out.Add() = status_of(ledger_, *device);
  }
  return Done{};
}

Status Maintenance::drain(const v1::DrainRequest& in, v1::DrainResponse& out, const CallPtr& call) {
  GPUADMIT_TRY(call->caller().require_admin("drain a GPU"));
  GPUADMIT_ASSIGN(Fleet::Slot* const slot, fleet_.select(in.device()));
  if (in.for_reset()) {
    GPUADMIT_ASSIGN(const core::ProcessId resetter, watch_caller(call->caller()));
    if (const auto& other = slot->health.resetter; other && *other != resetter) {
      return failure(ErrorCode::kFailedPrecondition, "pid ", other->pid,
                     " is resetting that GPU already");
    }
    slot->health.resetter = resetter;
  } else {
    slot->health.drained = true;
  }
  note(call->caller(), in.for_reset() ? "began a reset of" : "drained", slot);
  fleet_.refresh(*slot);
  return report(slot->id, *out.mutable_device());
}

Status Maintenance::resume(const v1::ResumeRequest& in, v1::ResumeResponse& out,
                           const CallPtr& call) {
  const Caller& caller = call->caller();
  GPUADMIT_TRY(caller.require_admin("resume a GPU"));
  GPUADMIT_ASSIGN(Fleet::Slot* const slot, fleet_.select(in.device()));
  core::DeviceHealth& health = slot->health;
  const bool clears = in.clear_fault() && health.fault;
  if (clears && health.fault->source != core::FaultSource::kXid) {
    return failure(ErrorCode::kFailedPrecondition, "clear_fault: the driver still reports this ",
                   "fault (", health.fault->cause, "); it clears by itself after a reset");
  }
  if (clears) {
    health.declared_reset = cat(caller.owner.user, " cleared its fault");
  }
  if (!in.for_reset()) {
    health.drained = false;
    note(caller, "resumed", slot);
  } else if (caller.process && health.resetter == caller.process->id) {
    health.resetter.reset();
  }
  fleet_.refresh(*slot);
  const std::uint64_t round = fleet_.want_all_samples();
  outbox_.postpone(
      call, now() + kSamplePatience,
      [this, round, clears] { return !clears || fleet_.sampled(round, core::kPatience * 8); },
      [this, id = slot->id, &out] { return report(id, *out.mutable_device()); });
  return Done{};
}

Status Maintenance::detach(const v1::DetachRequest& in, v1::DetachResponse& out,
                           const CallPtr& call) {
  GPUADMIT_TRY(call->caller().require_admin("detach the daemon"));
  store::DaemonState state = fleet_.daemon_state();
  if (in.for_reset()) {
    GPUADMIT_ASSIGN(const core::ProcessId detacher, watch_caller(call->caller()));
    state.detachers.insert(detacher);
  } else {
    state.detached = true;
  }
  note(call->caller(), "detached the daemon from the driver", nullptr);
  fleet_.set_daemon_state(std::move(state));
  outbox_.postpone(
      call, now() + kDetachPatience,
      [this] { return fleet_.probes().empty() || !fleet_.detached(); },
      [this, &out]() -> Status {
        if (!fleet_.detached()) {
          return failure(ErrorCode::kFailedPrecondition, "the daemon was attached again meanwhile");
        }
        if (const std::vector<pid_t> stuck = fleet_.probes(); !stuck.empty()) {
          return failure(ErrorCode::kFailedPrecondition, "the daemon is detached, but its probe ",
                         "(pid ", stuck.front(), ") is stuck in the driver and may keep GPUs open");
        }
        return report_all(*out.mutable_devices());
      });
  return Done{};
}

Status Maintenance::attach(const v1::AttachRequest& in, v1::AttachResponse& out,
                           const CallPtr& call) {
  const Caller& caller = call->caller();
  GPUADMIT_TRY(caller.require_admin("attach the daemon"));
  std::set<Fleet::Slot*> were_reset;
  for (const std::string& device : in.was_reset()) {
    GPUADMIT_ASSIGN(Fleet::Slot* const slot, fleet_.select(device));
    were_reset.insert(slot);
  }
  for (Fleet::Slot* slot : were_reset) {
    slot->health.declared_reset = cat(caller.owner.user, " reset it");
    fleet_.refresh(*slot);
  }
  store::DaemonState state = fleet_.daemon_state();
  if (!in.for_reset()) {
    state.detached = false;
  } else if (caller.process) {
    state.detachers.erase(caller.process->id);
  }
  note(caller, "attached the daemon to the driver", nullptr);
  fleet_.set_daemon_state(std::move(state));
  outbox_.postpone(
      call, now() + kSamplePatience,
      [this, round = fleet_.want_all_samples()] {
        return fleet_.settled() && fleet_.sampled(round);
      },
      [this, &out] { return report_all(*out.mutable_devices()); });
  return Done{};
}

std::set<core::ProcessId> Maintenance::resetters() const {
  std::set<core::ProcessId> all = fleet_.daemon_state().detachers;
  for (const Fleet::Slot* slot : fleet_.slots()) {
    if (slot->health.resetter) {
      all.insert(*slot->health.resetter);
    }
  }
  return all;
}

void Maintenance::process_exited(core::ProcessId process) {
  if (!resetters().contains(process)) {
    return;
  }
  journal_.note(v1::Event::ADMIN, LogLevel::kWarning, "",
                cat("pid ", process.pid, " exited in the middle of a reset, which is called off"));
  for (Fleet::Slot* slot : fleet_.slots()) {
    if (slot->health.resetter == process) {
      slot->health.resetter.reset();
      fleet_.refresh(*slot);
    }
  }
  store::DaemonState state = fleet_.daemon_state();
  state.detachers.erase(process);
  fleet_.set_daemon_state(std::move(state));
}

}  // namespace gpuadmit::daemon
