// Sums the stored hours up, through a connection of its own.
#pragma once

#include <string>

#include "core/base/result.h"
#include "gpuadmit/v1/devices.pb.h"

namespace gpuadmit::usage {

// `caller` is the name of the user who asks.
Status report(const std::string& path, const v1::GetUsageRequest& request,
              const std::string& caller, v1::GetUsageResponse& response);

}  // namespace gpuadmit::usage
