#include "daemon/coordinator/admission.h"

#include "core/base/check.h"
#include "core/schedule/resolve.h"
#include "daemon/coordinator/cgroup_watch.h"
#include "daemon/coordinator/messages.h"
#include "daemon/coordinator/requests.h"
#include "daemon/coordinator/sizes.h"
#include "proto/convert.h"

namespace gpuadmit::daemon {

// `ask` gives the ledger a call, which the ledger answers now or later through PendingCalls.
template <class Response, class Ask>
Status Admission::ask_ledger(Response& out, const CallPtr& call, Duration wait, Ask ask) {
  sampler_.expire_samples();
  const core::CallId call_id = calls_.add({call, [&out] { return out.mutable_grant(); },
                                           [&out] { return out.mutable_refusal(); }, wait});
  call->on_cancel = [this, call_id] {
    calls_.forget(call_id);
    ledger_.cancel(call_id);
  };
  Status asked = ask(call_id);
  if (!asked) {
    calls_.forget(call_id);
  }
  return asked;
}

template <class Response>
Status Admission::answer_with(core::GrantId id, Response& out) const {
  if (const core::Grant* grant = held_grant(id)) {
    fill(ledger_, *grant, *out.mutable_grant());
  } else {
    *out.mutable_refusal() = to_api(ledger_.ended_refusal(id));
  }
  return Done{};
}

Result<core::GrantId> Admission::issued_id(const std::string& grant_id) const {
  auto id = core::parse_grant_id(grant_id);
  if (!id) {
    return prefixed("grant_id", id.error());
  }
  if (!ledger_.may_have_issued(*id)) {
    return failure(ErrorCode::kNotFound, "grant_id: there has never been a grant ",
                   quote(grant_id));
  }
  return id;
}

Result<core::GrantId> Admission::own_id(const std::string& grant_id, const Caller& caller) const {
  GPUADMIT_ASSIGN(const core::GrantId id, issued_id(grant_id));
  if (const core::Grant* grant = ledger_.grant(id)) {
    GPUADMIT_TRY(caller.may_change(*grant));
  }
  return id;
}

const core::Grant* Admission::held_grant(core::GrantId id) const {
  const core::Grant* grant = ledger_.grant(id);
  return grant == nullptr || grant->lingers() ? nullptr : grant;
}

Status Admission::bind_process(const Process& process, os::Fd pidfd, core::Request& request) {
  if (const Status watched = processes_.watch(process.id, std::move(pidfd)); !watched) {
    const bool is_gone = watched.error().code == ErrorCode::kNotFound;
    return is_gone ? invalid("pid: the process to bind has exited") : watched;
  }
  request.process = process.id;
  request.ancestors = process.ancestors;
  request.process_name = process.name;
  return Done{};
}

Status Admission::bind_named(NamedHolder named, const Caller& caller, core::Request& request) {
  if (named.process) {
    GPUADMIT_TRY(bind_process(*named.process, std::move(named.pidfd), request));
  } else {
    request.cgroup = named.cgroup;
    request.cgroup_inode = named.cgroup_inode;
    // A unit that restarts has a new cgroup of the old name, and needs the old one's bytes.
    check_cgroups(ledger_, named.cgroup);
  }
  if (caller.admin && named.owner.uid != caller.owner.uid) {
    request.owner = named.owner;
    request.admin_uid = caller.owner.uid;
  }
  return Done{};
}

Status Admission::bind_holder(Result<NamedHolder>* named, const Caller& caller,
                              core::Request& request) {
  if (named != nullptr) {
    GPUADMIT_TRY(*named);
    return bind_named(std::move(**named), caller, request);
  }
  if (!caller.process) {
    return failure(ErrorCode::kFailedPrecondition,
                   "the daemon cannot see the calling process, so it can grant only a lease");
  }
  return bind_process(*caller.process, {}, request);
}

// Its owner follows from its holder, its devices from its owner, and its size from both.
Status Admission::prepare_new(const v1::AcquireRequest& in, const Caller& caller,
                              Result<NamedHolder>* named, core::Request& request) {
  GPUADMIT_TRY(apply_limits(caller, *settings_.read(), request));
  if (!in.requeues().empty()) {
    if (const auto old = own_id(in.requeues(), caller); !old) {
      return prefixed("requeues", old.error());
    }
  }
  if (!in.lease_only() && in.pods().empty()) {
    GPUADMIT_TRY(bind_holder(named, caller, request));
  }
  if (!in.accepts_mig()) {
    core::keep_to_whole_gpus(ledger_.devices(), in.has_accepts_mig(), request);
  }
  return resolve_size(ledger_, peaks_, request);
}

Status Admission::acquire(const v1::AcquireRequest& in, v1::AcquireResponse& out,
                          const CallPtr& call) {
  if (!in.has_pid() && in.cgroup().empty()) {
    return admit(in, out, call, nullptr);
  }
  call->on_cancel = lookup_.find(
      call->caller(), in.pid(), in.cgroup(), [this, &in, &out, call](Result<NamedHolder>& named) {
        outbox_.handle(call, [&](const CallPtr& same) { return admit(in, out, same, &named); });
      });
  return Done{};
}

Status Admission::admit(const v1::AcquireRequest& in, v1::AcquireResponse& out, const CallPtr& call,
                        Result<NamedHolder>* named) {
  const Instant began = now();
  const Caller& caller = call->caller();
  GPUADMIT_ASSIGN(core::Request request,
                  read_request(in, caller, *settings_.read(), registry_.board().read()->names));
  // A repeat is told what became of the first request, even if that one's process has gone or a
  // reload has lowered the limits.
  const bool is_repeat =
      !in.dry_run() && ledger_.requests().find(caller.owner.uid, in.request_id()) != nullptr;
  if (!is_repeat) {
    GPUADMIT_TRY(prepare_new(in, caller, named, request));
  }
  const Duration wait = in.dry_run() ? Duration::zero() : clamp_span(in.wait_ms());
  Status asked = ask_ledger(out, call, wait, [&](core::CallId call_id) {
    return ledger_.acquire(call_id, std::move(request), wait, began);
  });
  if (calls_.observer != nullptr) {
    calls_.observer->decided(now() - began);
  }
  return asked;
}

Result<std::optional<core::GrantId>> Admission::withdraw(const std::string& request_id,
                                                         const Caller& caller) {
  const core::RequestLog::Entry* entry =
      caller.owner.contained ? ledger_.requests().find(caller.owner.uid, request_id) : nullptr;
  if (entry != nullptr && std::holds_alternative<core::Arrival>(entry->outcome)) {
    const core::Request& request = ledger_.waiter(std::get<core::Arrival>(entry->outcome))->request;
    if (!request.owner.contained || request.admin_uid) {
      return failure(ErrorCode::kPermissionDenied, "that request was made on the host");
    }
  }
  return ledger_.withdraw(caller.owner.uid, request_id);
}

Status Admission::release(const v1::ReleaseRequest& in, v1::ReleaseResponse& out,
                          const CallPtr& call) {
  const Caller& caller = call->caller();
  std::optional<core::GrantId> id;
  if (!in.request_id().empty()) {
    GPUADMIT_ASSIGN(id, withdraw(in.request_id(), caller));
  } else {
    GPUADMIT_ASSIGN(id, issued_id(in.grant_id()));
  }
  if (const core::Grant* grant = id ? ledger_.grant(*id) : nullptr) {
    GPUADMIT_TRY(caller.may_change(*grant));
    const bool by_owner = grant->request.owner.uid == caller.owner.uid;
    const core::EndCause cause{EndReason::kReleased, by_owner ? "" : "by " + caller.owner.user};
    if (in.failed()) {
      ledger_.mark_failed(grant->id);
    }
    out.set_released(!in.linger() || !grant->lingers());
    in.linger() ? ledger_.leave(grant->id, cause, now()) : ledger_.end(grant->id, cause);
  }
  return Done{};
}

Status Admission::renew(const v1::RenewRequest& in, v1::RenewResponse& out, const CallPtr& call) {
  GPUADMIT_ASSIGN(const core::GrantId id, own_id(in.grant_id(), call->caller()));
  std::optional<Duration> ttl;
  if (in.has_ttl_ms()) {
    GPUADMIT_ASSIGN(ttl, read_span("ttl_ms", in.ttl_ms()));
  }
  ledger_.renew(id, ttl, now());
  return answer_with(id, out);
}

Status Admission::resize(const v1::ResizeRequest& in, v1::ResizeResponse& out,
                         const CallPtr& call) {
  GPUADMIT_ASSIGN(const core::GrantId id, own_id(in.grant_id(), call->caller()));
  if (in.bytes() == 0) {
    return invalid("bytes: must be above 0; release the grant to give all of it back");
  }
  const Duration wait = clamp_span(in.wait_ms());
  return ask_ledger(out, call, wait, [&](core::CallId call_id) {
    return ledger_.resize(call_id, id, in.bytes(), wait, now());
  });
}

Status Admission::mark_ready(const v1::MarkReadyRequest& in, v1::MarkReadyResponse& out,
                             const CallPtr& call) {
  GPUADMIT_ASSIGN(const core::GrantId id, own_id(in.grant_id(), call->caller()));
  ledger_.mark_ready(id);
  return answer_with(id, out);
}

Status Admission::report_limit(const v1::ReportLimitRequest& in, v1::ReportLimitResponse& out,
                               const CallPtr& call) {
  GPUADMIT_ASSIGN(const core::GrantId id, own_id(in.grant_id(), call->caller()));
  if (in.bytes() == 0) {
    return invalid("bytes: must be above 0");
  }
  const core::Grant* grant = ledger_.grant(id);
  if (grant != nullptr && !grant->lingers() && !in.allocated_bytes().empty()) {
    if (std::ssize(grant->devices) != in.allocated_bytes_size()) {
      return invalid("allocated_bytes: must have one figure for each of the grant's ",
                     grant->devices.size(), " GPUs");
    }
    ledger_.report_allocated(id, in.raises(),
                             {in.allocated_bytes().begin(), in.allocated_bytes().end()});
  }
  // A program that was refused more than the whole GPU was only testing how much it may have.
  Bytes refused = in.refused_bytes();
  if (grant != nullptr &&
      refused > ledger_.device(grant->devices.front().device)->record->facts.visible_bytes) {
    refused = grant->bytes;
  }
  ledger_.report_limit(id, {in.bytes(), in.attached()}, refused);
  return answer_with(id, out);
}

Status Admission::set_idle(const v1::SetIdleRequest& in, v1::SetIdleResponse& out,
                           const CallPtr& call) {
  GPUADMIT_ASSIGN(const core::GrantId id, own_id(in.grant_id(), call->caller()));
  if (const core::Grant* grant = held_grant(id)) {
    GPUADMIT_ASSIGN(const std::optional<core::Idle> idle, read_idle(in, grant->bytes));
    ledger_.set_idle(id, idle);
    // A holder that declines must not be told that it is still recalled.
    if (grant->recall) {
      ledger_.serve(now());
    }
  }
  return answer_with(id, out);
}

Status Admission::recall(const v1::RecallGrantRequest& in, v1::RecallGrantResponse& out,
                         const CallPtr& call) {
  GPUADMIT_ASSIGN(const core::GrantId id, own_id(in.grant_id(), call->caller()));
  if (const core::Grant* grant = ledger_.grant(id);
      grant != nullptr && !grant->request.pods.empty()) {
    return failure(ErrorCode::kFailedPrecondition, "grant ", core::format_grant_id(id),
                   " is bound to pods, which would not hear of a recall; delete them");
  }
  ledger_.recall(id, call->caller().owner.user, now());
  return answer_with(id, out);
}

Status Admission::cancel(const v1::CancelWaiterRequest& in, v1::CancelWaiterResponse& out,
                         const CallPtr& call) {
  const Result<core::Arrival> id = core::parse_waiter_id(in.waiter_id());
  if (!id) {
    return prefixed("waiter_id", id.error());
  }
  const core::Waiter* waiter = ledger_.waiter(*id);
  if (waiter == nullptr) {
    return Done{};
  }
  const std::string name = "waiter " + core::format_waiter_id(*id);
  GPUADMIT_TRY(call->caller().may_change(name, waiter->request.owner));
  // A growth that is told GRANT_ENDED would take its grant for gone.
  const bool grows = waiter->grows.has_value();
  ledger_.dismiss(*id, {grows ? RefusalReason::kWaitElapsed : RefusalReason::kGrantEnded, grows,
                        cat(name, " was cancelled by ", call->caller().owner.user)});
  out.set_cancelled(true);
  return Done{};
}

Status Admission::set_pods(const v1::SetPodsRequest& in, v1::SetPodsResponse& out,
                           const CallPtr& call) {
  GPUADMIT_ASSIGN(const core::GrantId id, own_id(in.grant_id(), call->caller()));
  GPUADMIT_ASSIGN(std::vector<std::string> pods, read_pods(in.pods()));
  if (const core::Grant* grant = ledger_.grant(id);
      grant != nullptr && grant->request.pods.empty()) {
    return failure(ErrorCode::kFailedPrecondition, "grant ", core::format_grant_id(id),
                   " is not bound to pods");
  }
  ledger_.set_pods(id, std::move(pods));
  return answer_with(id, out);
}

Status Admission::watch(const v1::WatchGrantRequest& in, const CallPtr& call) {
  GPUADMIT_ASSIGN(const core::GrantId id, issued_id(in.grant_id()));
  watchers_.add(id, call);
  return Done{};
}

}  // namespace gpuadmit::daemon
