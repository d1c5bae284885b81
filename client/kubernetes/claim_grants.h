// The grants of claims. The daemon is the only record of them: a request id names its claim.
#pragma once

#include "client/connection.h"
#include "client/kubernetes/offers.h"

namespace gpuadmit::kubernetes {

using Grants = std::vector<v1::Grant>;

// What pods hold that the scheduler does not count: grants of no claim, and those that have grown.
struct Unclaimed {
  Bytes bytes = 0;
  std::uint32_t grants = 0;
};

bool uses_gpu(const Grants& grants);
// What a container may allocate on each of the claim's GPUs.
Bytes least_size(const Grants& grants);

// Any thread may use it.
class ClaimGrants {
 public:
  ClaimGrants(const std::string& socket, std::stop_token stop);

  Result<v1::GetStatusResponse> status(bool fresh);
  Result<std::vector<GpuRecord>> gpus();
  // By the GPU's UUID.
  Result<std::map<std::string, Unclaimed>> unclaimed(const v1::GetStatusResponse& status);
  // By the claim's UID.
  Result<std::map<std::string, Grants>> list();
  // Leaves the claim one grant for each of its parts, in their order, and bound to its pods. Where
  // `listed` shows that it is so already, the daemon is not asked.
  Result<Grants> hold(const ClaimRecord& record, Clock::time_point until, const Grants& listed,
                      const std::stop_token& stop);
  Status release(const std::string& uid);
  // Returns the grant as it then is.
  Result<v1::Grant> report_limit(const v1::Grant& grant, Bytes limit, bool attached);
  Result<v1::Grant> report_count(const v1::Grant& grant, std::uint64_t raises, Bytes allocated);

 private:
  Result<v1::Grant> acquire(const ClaimRecord& record, int index, Clock::time_point until,
                            const std::stop_token& stop);
  Result<Grants> grants_of_pods();
  Result<v1::Grant> bind(const v1::Grant& grant, const ClaimRecord& record);

  detail::Connection daemon_;
  const detail::CallOptions options_;
};

}  // namespace gpuadmit::kubernetes
