// The handlers with which admins drain, resume, detach and attach.
#pragma once

#include "daemon/coordinator/fleet.h"
#include "daemon/coordinator/outbox.h"
#include "daemon/process/process_watch.h"

namespace gpuadmit::daemon {

class Maintenance {
 public:
  Maintenance(const core::Ledger& ledger, Fleet& fleet, Journal& journal, Outbox& outbox,
              ProcessWatch& processes)
      : ledger_(ledger), fleet_(fleet), journal_(journal), outbox_(outbox), processes_(processes) {}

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
  void note(const Caller& caller, std::string_view what, const Fleet::Slot* slot);
  Status report(const core::DeviceId& id, v1::DeviceStatus& out) const;
  Status report_all(google::protobuf::RepeatedPtrField<v1::DeviceStatus>& out) const;

  const core::Ledger& ledger_;
  Fleet& fleet_;
  Journal& journal_;
  Outbox& outbox_;
  ProcessWatch& processes_;
};

}  // namespace gpuadmit::daemon
