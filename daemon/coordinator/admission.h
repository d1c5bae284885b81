// The handlers of the Admission service.
#pragma once

#include "daemon/coordinator/grant_watchers.h"
#include "daemon/coordinator/pending_calls.h"
#include "daemon/coordinator/sampler.h"
#include "daemon/process/holder_lookup.h"
#include "daemon/process/process_watch.h"
#include "daemon/usage/peaks.h"
#include "gpuadmit/v1/admission.pb.h"

namespace gpuadmit::daemon {

class Admission {
 public:
  Admission(Loop& loop, const CurrentSettings& settings, core::Ledger& ledger, Outbox& outbox,
            PendingCalls& calls, GrantWatchers& watchers, const DeviceRegistry& registry,
            Sampler& sampler, ProcessWatch& processes, const usage::PeakHistory& peaks)
      : settings_(settings),
        ledger_(ledger),
        outbox_(outbox),
        calls_(calls),
        watchers_(watchers),
        registry_(registry),
        sampler_(sampler),
        processes_(processes),
        peaks_(peaks),
        lookup_(loop) {}

  Status acquire(const v1::AcquireRequest& in, v1::AcquireResponse& out, const CallPtr& call);
  Status release(const v1::ReleaseRequest& in, v1::ReleaseResponse& out, const CallPtr& call);
  Status renew(const v1::RenewRequest& in, v1::RenewResponse& out, const CallPtr& call);
  Status resize(const v1::ResizeRequest& in, v1::ResizeResponse& out, const CallPtr& call);
  Status mark_ready(const v1::MarkReadyRequest& in, v1::MarkReadyResponse& out,
                    const CallPtr& call);
  Status report_limit(const v1::ReportLimitRequest& in, v1::ReportLimitResponse& out,
                      const CallPtr& call);
  Status set_idle(const v1::SetIdleRequest& in, v1::SetIdleResponse& out, const CallPtr& call);
  Status recall(const v1::RecallGrantRequest& in, v1::RecallGrantResponse& out,
                const CallPtr& call);
  Status cancel(const v1::CancelWaiterRequest& in, v1::CancelWaiterResponse& out,
                const CallPtr& call);
  Status set_pods(const v1::SetPodsRequest& in, v1::SetPodsResponse& out, const CallPtr& call);
  Status watch(const v1::WatchGrantRequest& in, const CallPtr& call);

 private:
  // `named` is what `pid` or `cgroup` names, or null without those fields.
  Status admit(const v1::AcquireRequest& in, v1::AcquireResponse& out, const CallPtr& call,
               Result<NamedHolder>* named);
  Status prepare_new(const v1::AcquireRequest& in, const Caller& caller, Result<NamedHolder>* named,
                     core::Request& request);
  Status bind_holder(Result<NamedHolder>* named, const Caller& caller, core::Request& request);
  Status bind_named(NamedHolder named, const Caller& caller, core::Request& request);
  Status bind_process(const Process& process, os::Fd pidfd, core::Request& request);
  // These two also accept a grant that has ended. The second only one that the caller may change.
  [[nodiscard]] Result<core::GrantId> issued_id(const std::string& grant_id) const;
  [[nodiscard]] Result<core::GrantId> own_id(const std::string& grant_id,
                                             const Caller& caller) const;
  // Null where it has ended or lingers.
  [[nodiscard]] const core::Grant* held_grant(core::GrantId id) const;
  Result<std::optional<core::GrantId>> withdraw(const std::string& request_id,
                                                const Caller& caller);
  template <class Response, class Ask>
  Status ask_ledger(Response& out, const CallPtr& call, Duration wait, Ask ask);
  template <class Response>
  Status answer_with(core::GrantId id, Response& out) const;

  const CurrentSettings& settings_;
  core::Ledger& ledger_;
  Outbox& outbox_;
  PendingCalls& calls_;
  GrantWatchers& watchers_;
  const DeviceRegistry& registry_;
  Sampler& sampler_;
  ProcessWatch& processes_;
  const usage::PeakHistory& peaks_;
  HolderLookup lookup_;
};

}  // namespace gpuadmit::daemon
