// The library's requests as the API's messages, and the API's refusals as its failures.
#pragma once

#include "client/client.h"
#include "gpuadmit/v1/admission.pb.h"

namespace gpuadmit::detail {

Result<v1::AcquireRequest> to_api(const std::vector<RequestField>& fields);

Failure refused(const v1::Refusal& refusal);

// Why the grant ended, for a refusal whose reason is GRANT_ENDED.
Ending ending_of(const v1::Refusal& refusal);

// Fails where the call failed or was refused.
template <class Response>
Result<Done, Failure> granted(const Result<Response>& response) {
  if (!response) {
    return Failure(response.error());
  }
  if (response->has_refusal()) {
    return refused(response->refusal());
  }
  return Done{};
}

}  // namespace gpuadmit::detail
