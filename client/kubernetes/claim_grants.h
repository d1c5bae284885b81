// The grants of claims. The daemon is the only record of them: a request id names its claim.
#pragma once

#include "client/connection.h"
#include "client/kubernetes/offers.h"

namespace gpuadmit::kubernetes {

using Grants = std::vector<v1::Grant>;

// Any thread may use it, but only one at a time for each claim.
class ClaimGrants {
 public:
  ClaimGrants(const std::string& socket, std::stop_token stop);

  Result<v1::GetStatusResponse> status(bool fresh);
  Result<std::vector<GpuRecord>> gpus();
  // By the claim's UID.
  Result<std::map<std::string, Grants>> list();
  // Leaves the claim one grant for each of its parts, in their order, and bound to its pods. Where
  // `listed` shows that it is so already, the daemon is not asked.
  Result<Grants> hold(const ClaimRecord& record, Clock::time_point until, const Grants& listed);
  Status release(const std::string& uid);
  // Returns the grant as it then is.
  Result<v1::Grant> report_limit(const v1::Grant& grant, Bytes limit, bool attached);

 private:
  Result<v1::Grant> acquire(const ClaimRecord& record, int index, Clock::time_point until);
  Result<v1::Grant> bind(const v1::Grant& grant, const ClaimRecord& record);

  detail::Connection daemon_;
  const detail::CallOptions options_;
};

}  // namespace gpuadmit::kubernetes
