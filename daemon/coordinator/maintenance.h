// The handlers with which admins drain, resume, detach and attach.
#pragma once

#include "daemon/coordinator/outbox.h"
#include "daemon/coordinator/sampler.h"
#include "daemon/process/process_watch.h"

namespace gpuadmit::daemon {

class Maintenance {
 public:
  Maintenance(const core::Ledger& ledger, const store::Store& store, DeviceRegistry& registry,
              HealthMonitor& health, Sampler& sampler, EventLog& events, Outbox& outbox,
              ProcessWatch& processes)
      : ledger_(ledger),
        store_(store),
        registry_(registry),
        health_(health),
        sampler_(sampler),
        events_(events),
        outbox_(outbox),
        processes_(processes) {}

  Status drain(const v1::DrainRequest& in, v1::DrainResponse& out, const CallPtr& call);
  Status resume(const v1::ResumeRequest& in, v1::ResumeResponse& out, const CallPtr& call);
  Status detach(const v1::DetachRequest& in, v1::DetachResponse& out, const CallPtr& call);
  Status attach(const v1::AttachRequest& in, v1::AttachResponse& out, const CallPtr& call);

  // The processes that are in the middle of a reset.
  [[nodiscard]] std::set<core::ProcessId> resetters() const;
  // Undoes whatever this process had drained or detached for a reset.
  void process_exited(core::ProcessId process);

 private:
  Result<core::ProcessId> watch_caller(const Caller& caller);
  void note(const Caller& caller, std::string_view what, const Gpu* gpu);
  void set_daemon_state(store::DaemonState state);
  Status answer_when(const CallPtr& call, Duration timeout, std::function<bool()> is_due,
                     std::function<Status()> answer);
  Status report(const core::DeviceId& id, v1::DeviceStatus& out) const;
  Status report_all(google::protobuf::RepeatedPtrField<v1::DeviceStatus>& out) const;

  const core::Ledger& ledger_;
  const store::Store& store_;
  DeviceRegistry& registry_;
  HealthMonitor& health_;
  Sampler& sampler_;
  EventLog& events_;
  Outbox& outbox_;
  ProcessWatch& processes_;
};

}  // namespace gpuadmit::daemon
