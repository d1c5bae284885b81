// Prometheus metrics, served on loopback.
#pragma once

#include <memory>
#include <string>

#include "daemon/base/loop.h"
#include "daemon/coordinator/decision_observer.h"

namespace gpuadmit::daemon {

class Coordinator;

// Serves until the result is destroyed, which may not happen on the coordinator's loop.
Result<std::shared_ptr<DecisionObserver>> serve_metrics(const std::string& address, Loop& loop,
                                                        Coordinator& coordinator);

}  // namespace gpuadmit::daemon
