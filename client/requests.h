// A request as the API's message.
#pragma once

#include "client/client.h"
#include "gpuadmit/v1/admission.pb.h"

namespace gpuadmit::detail {

Result<v1::AcquireRequest> to_api(const Request& in);

}  // namespace gpuadmit::detail
