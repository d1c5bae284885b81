// Prometheus metrics, served on loopback.
#pragma once

#include <memory>
#include <string>

#include "daemon/base/loop.h"
#include "daemon/engine/meter.h"

namespace gpuadmit::daemon {

class Engine;

// Serves until the meter is destroyed, which may not happen on the engine's loop.
Result<std::shared_ptr<Meter>> serve_metrics(const std::string& address, Loop& loop,
                                             Engine& engine);

}  // namespace gpuadmit::daemon
