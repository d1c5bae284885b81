// The life of a running daemon: it puts the parts together, starts them in order, and stops them.
#pragma once

#include "daemon/service/options.h"

namespace gpuadmit::daemon {

// Returns after SIGTERM or SIGINT, or with the reason why the daemon could not start.
Status serve(const Options& options);

}  // namespace gpuadmit::daemon
