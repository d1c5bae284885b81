// Turns each of the daemon's answers, or its silence, into the node's slices.
#pragma once

#include "client/kubernetes/claim_grants.h"
#include "client/kubernetes/log.h"
#include "client/kubernetes/slices.h"

namespace gpuadmit::kubernetes {

class Publisher {
 public:
  Publisher(const Options& options, const ApiServer& api, ClaimGrants& grants);

  void follow(const Result<v1::GetStatusResponse>& status, Clock::time_point now);

 private:
  Result<std::vector<Offer>> offers_for(v1::GetStatusResponse status, Clock::time_point now);

  ClaimGrants& grants_;
  Offers offers_;
  Slices slices_;
  std::vector<GpuRecord> records_;
  std::map<std::string, Unclaimed> unclaimed_;
  std::string summary_;  // of the status for which those two hold
  Clock::time_point answered_at_ = Clock::now();
  Clock::time_point next_try_;
  Duration pause_{};
  FailureLog failures_{"publishing"};
  FailureLog driver_failures_{"the daemon's use of the driver"};
};

}  // namespace gpuadmit::kubernetes
