// Acquires, and tells the user meanwhile what the request waits for.
#pragma once

#include "client/cli/console.h"

namespace gpuadmit::cli {

Result<v1::AcquireResponse> acquire_with_progress(Console& console, v1::AcquireRequest request,
                                                  const std::stop_token& stop);

}  // namespace gpuadmit::cli
