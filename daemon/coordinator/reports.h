// The handlers that read the ledger.
#pragma once

#include "daemon/coordinator/fleet.h"
#include "daemon/coordinator/outbox.h"

namespace gpuadmit::daemon {

v1::DeviceStatus status_of(const core::Ledger& ledger, const core::Device& device);

class Reports {
 public:
  Reports(const Settings& settings, bool simulated, const core::Ledger& ledger, Fleet& fleet,
          const store::Store& store, Outbox& outbox)
      : settings_(settings),
        simulated_(simulated),
        ledger_(ledger),
        fleet_(fleet),
        store_(store),
        outbox_(outbox) {}

  Status get_status(const v1::GetStatusRequest& in, v1::GetStatusResponse& out,
                    const CallPtr& call);
  Status list_grants(const v1::ListGrantsRequest& in, v1::ListGrantsResponse& out,
                     const CallPtr& call);

  void fill_status(v1::GetStatusResponse& out) const;
  // One line, for systemd.
  [[nodiscard]] std::string summary() const;

 private:
  const Settings& settings_;
  const bool simulated_;
  const core::Ledger& ledger_;
  Fleet& fleet_;
  const store::Store& store_;
  Outbox& outbox_;
};

}  // namespace gpuadmit::daemon
