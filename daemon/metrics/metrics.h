// Prometheus metrics, and the server for them.
#pragma once

#include <memory>
#include <string>

#include "daemon/base/loop.h"
#include "daemon/coordinator/decision_observer.h"

namespace gpuadmit::daemon {

class Coordinator;

class MetricsServer : public DecisionObserver {
 public:
  // Serves there from now on, or nowhere if it is empty. If that fails, it serves as before. This
  // waits for the scrapes under way, so it may not run on the coordinator's loop.
  virtual Status listen(const std::string& address) = 0;
};

std::unique_ptr<MetricsServer> make_metrics(Loop& loop, Coordinator& coordinator);

}  // namespace gpuadmit::daemon
