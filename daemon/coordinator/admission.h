// The handlers of the Admission service.
#pragma once

#include "daemon/coordinator/fleet.h"
#include "daemon/coordinator/relay.h"
#include "daemon/process/process_watch.h"
#include "gpuadmit/v1/admission.pb.h"

namespace gpuadmit::daemon {

class Admission {
 public:
  Admission(const Settings& settings, core::Ledger& ledger, Relay& relay, Fleet& fleet,
            ProcessWatch& processes)
      : settings_(settings), ledger_(ledger), relay_(relay), fleet_(fleet), processes_(processes) {}

  Status acquire(const v1::AcquireRequest& in, v1::AcquireResponse& out, const CallPtr& call);
  Status release(const v1::ReleaseRequest& in, v1::ReleaseResponse& out, const CallPtr& call);
  Status renew(const v1::RenewRequest& in, v1::RenewResponse& out, const CallPtr& call);
  Status resize(const v1::ResizeRequest& in, v1::ResizeResponse& out, const CallPtr& call);
  Status mark_ready(const v1::MarkReadyRequest& in, v1::MarkReadyResponse& out,
                    const CallPtr& call);
  Status watch(const v1::WatchGrantRequest& in, const CallPtr& call);

 private:
  Status bind(const v1::AcquireRequest& in, const Caller& caller, core::Request& request);
  [[nodiscard]] Result<core::GrantId> known(const std::string& grant_id) const;
  [[nodiscard]] Result<core::GrantId> own(const std::string& grant_id, const Caller& caller) const;
  Result<std::optional<core::GrantId>> withdraw(const std::string& request_id,
                                                const Caller& caller);
  template <class Response, class Ask>
  Status ask_ledger(Response& out, const CallPtr& call, Ask ask);
  template <class Response>
  Status answer_with(core::GrantId id, Response& out) const;

  const Settings& settings_;
  core::Ledger& ledger_;
  Relay& relay_;
  Fleet& fleet_;
  ProcessWatch& processes_;
};

}  // namespace gpuadmit::daemon
