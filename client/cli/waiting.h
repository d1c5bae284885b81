// Acquires, and tells the user meanwhile what the request waits for.
#pragma once

#include "client/cli/arguments.h"
#include "client/cli/console.h"

namespace gpuadmit::cli {

// `request` is that of the arguments, as the command has completed it. Their --wait, if they have
// one, replaces its wait and covers the start gate too. A grant that is recalled at the gate comes
// back still WAITING.
Result<v1::AcquireResponse> acquire_with_progress(Console& console, const Arguments& arguments,
                                                  AcquireRequest request,
                                                  const std::stop_token& stop);

}  // namespace gpuadmit::cli
