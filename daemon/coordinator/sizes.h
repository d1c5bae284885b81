// Gives a request that asks for a share, or for what its last runs needed, its size in bytes.
#pragma once

#include "core/ledger.h"
#include "daemon/usage/peaks.h"

namespace gpuadmit::daemon {

// After its owner and its devices are settled.
Status resolve_size(const core::Ledger& ledger, const usage::PeakHistory& peaks,
                    core::Request& request);

}  // namespace gpuadmit::daemon
