#include "daemon/coordinator/maintenance.h"

#include "core/base/check.h"
#include "daemon/coordinator/reports.h"

namespace gpuadmit::daemon {
namespace {

constexpr Duration kDetachTimeout = std::chrono::seconds(10);
// Initialising every GPU can take many seconds.
constexpr Duration kSampleTimeout = std::chrono::seconds(50);
constexpr Duration kClearFaultTimeout = std::chrono::seconds(2);

}  // namespace

Result<core::ProcessId> Maintenance::watch_caller(const Caller& caller) {
  if (!caller.process) {
    return failure(ErrorCode::kFailedPrecondition, "for_reset: the daemon cannot see the caller");
  }
  GPUADMIT_TRY(processes_.watch(caller.process->id));
  return caller.process->id;
}

void Maintenance::note(const Caller& caller, std::string_view what, const Gpu* gpu) {
  events_.note(v1::Event::ADMIN, LogLevel::kInfo, gpu == nullptr ? "" : gpu->id,
               cat(caller.owner.user, " ", what, gpu == nullptr ? "" : " " + gpu->title()));
}

void Maintenance::set_daemon_state(store::DaemonState state) {
  const bool changes = state.is_detached() != registry_.daemon_state().is_detached();
  registry_.set_daemon_state(std::move(state));
  if (changes) {
    sampler_.restart();
  }
}

// The answer follows the commit, so that it can tell the admin of a change that was not stored.
Status Maintenance::answer_when(const CallPtr& call, Duration timeout, std::function<bool()> is_due,
                                std::function<Status()> answer) {
  outbox_.postpone(call, Outbox::When::kAfterCommit, now() + timeout, std::move(is_due),
                   [this, answer = std::move(answer)]() -> Status {
                     if (!store_.has_durable_rows()) {
                       return answer();
                     }
                     return failure(ErrorCode::kFailedPrecondition, "the change is in effect, but ",
                                    "could not be stored, so a restart would lose it: ",
                                    printable(store_.problem()));
                   });
  return Done{};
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
  GPUADMIT_ASSIGN(Gpu* const gpu, registry_.select(in.device()));
  if (in.for_reset()) {
    GPUADMIT_ASSIGN(const core::ProcessId resetter, watch_caller(call->caller()));
    if (const auto& other = gpu->health.resetter; other && *other != resetter) {
      return failure(ErrorCode::kFailedPrecondition, "pid ", other->pid,
                     " is resetting that GPU already");
    }
    gpu->health.resetter = resetter;
  } else {
    gpu->health.drained = true;
  }
  note(call->caller(), in.for_reset() ? "began a reset of" : "drained", gpu);
  health_.refresh(*gpu);
  return answer_when(call, {}, nullptr,
                     [this, id = gpu->id, &out] { return report(id, *out.mutable_device()); });
}

Status Maintenance::resume(const v1::ResumeRequest& in, v1::ResumeResponse& out,
                           const CallPtr& call) {
  const Caller& caller = call->caller();
  GPUADMIT_TRY(caller.require_admin("resume a GPU"));
  GPUADMIT_ASSIGN(Gpu* const gpu, registry_.select(in.device()));
  core::DeviceHealth& health = gpu->health;
  const bool clears = in.clear_fault() && health.fault;
  if (clears && health.fault->source != core::FaultSource::kXid) {
    return failure(ErrorCode::kFailedPrecondition, "clear_fault: the driver still reports this ",
                   "fault (", health.fault->cause, "); it clears by itself after a reset");
  }
  if (const Gpu* parent = gpu->parent;
      in.clear_fault() && parent != nullptr && parent->health.fault) {
    return failure(ErrorCode::kFailedPrecondition, "clear_fault: the fault is of all of ",
                   parent->title(), ", so name that one");
  }
  if (clears) {
    health.declared_reset = cat(caller.owner.user, " cleared its fault");
  }
  if (!in.for_reset()) {
    health.drained = false;
    note(caller, "resumed", gpu);
  } else if (caller.process && health.resetter == caller.process->id) {
    health.resetter.reset();
  }
  health_.refresh(*gpu);
  const std::uint64_t round = sampler_.want_all_samples();
  return answer_when(
      call, kSampleTimeout,
      [this, round, clears] { return !clears || sampler_.sampled(round, kClearFaultTimeout); },
      [this, id = gpu->id, &out] { return report(id, *out.mutable_device()); });
}

Status Maintenance::detach(const v1::DetachRequest& in, v1::DetachResponse& out,
                           const CallPtr& call) {
  GPUADMIT_TRY(call->caller().require_admin("detach the daemon"));
  store::DaemonState state = registry_.daemon_state();
  if (in.for_reset()) {
    GPUADMIT_ASSIGN(const core::ProcessId detacher, watch_caller(call->caller()));
    state.detachers.insert(detacher);
  } else {
    state.detached = true;
  }
  note(call->caller(), "detached the daemon from the driver", nullptr);
  set_daemon_state(std::move(state));
  return answer_when(
      call, kDetachTimeout,
      [this] { return sampler_.probes().empty() || !registry_.daemon_state().is_detached(); },
      [this, &out]() -> Status {
        if (!registry_.daemon_state().is_detached()) {
          return failure(ErrorCode::kFailedPrecondition, "the daemon was attached again meanwhile");
        }
        if (const std::vector<pid_t> stuck = sampler_.probes(); !stuck.empty()) {
          return failure(ErrorCode::kFailedPrecondition, "the daemon is detached, but its probe ",
                         "(pid ", stuck.front(), ") is stuck in the driver and may keep GPUs open");
        }
        return report_all(*out.mutable_devices());
      });
}

Status Maintenance::attach(const v1::AttachRequest& in, v1::AttachResponse& out,
                           const CallPtr& call) {
  const Caller& caller = call->caller();
  GPUADMIT_TRY(caller.require_admin("attach the daemon"));
  std::set<Gpu*> were_reset;
  for (const std::string& device : in.was_reset()) {
    GPUADMIT_ASSIGN(Gpu* const gpu, registry_.select(device));
    were_reset.insert(gpu);
  }
  for (Gpu* gpu : were_reset) {
    gpu->health.declared_reset = cat(caller.owner.user, " reset it");
    health_.refresh(*gpu);
  }
  store::DaemonState state = registry_.daemon_state();
  if (!in.for_reset()) {
    state.detached = false;
  } else if (caller.process) {
    state.detachers.erase(caller.process->id);
  }
  note(caller, "attached the daemon to the driver", nullptr);
  set_daemon_state(std::move(state));
  return answer_when(
      call, kSampleTimeout,
      [this, round = sampler_.want_all_samples()] {
        return sampler_.has_first_samples() && sampler_.sampled(round);
      },
      [this, &out] { return report_all(*out.mutable_devices()); });
}

std::set<core::ProcessId> Maintenance::resetters() const {
  std::set<core::ProcessId> all = registry_.daemon_state().detachers;
  for (const Gpu* gpu : registry_.present()) {
    if (gpu->health.resetter) {
      all.insert(*gpu->health.resetter);
    }
  }
  return all;
}

void Maintenance::process_exited(core::ProcessId process) {
  if (!resetters().contains(process)) {
    return;
  }
  events_.note(v1::Event::ADMIN, LogLevel::kWarning, "",
               cat("pid ", process.pid, " exited in the middle of a reset, which is called off"));
  for (Gpu* gpu : registry_.present()) {
    if (gpu->health.resetter == process) {
      gpu->health.resetter.reset();
      health_.refresh(*gpu);
    }
  }
  store::DaemonState state = registry_.daemon_state();
  state.detachers.erase(process);
  set_daemon_state(std::move(state));
}

}  // namespace gpuadmit::daemon
