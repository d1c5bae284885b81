// Which processes have run work on one GPU since the last reading.
#pragma once

#include <vector>

#include "daemon/probe/nvml_calls.h"
#include "daemon/probe/process_cache.h"

namespace gpuadmit::probe {

class ActivityReader {
 public:
  // After `processes` has filled the reading.
  void read(const os::Library& nvml, nvmlDevice_t device, const ProcessCache& processes,
            Reading& reading);

 private:
  std::vector<nvmlProcessUtilizationSample_t> samples_;  // kept for its room
  unsigned long long last_seen_ = 0;                     // the driver's time of its newest sample
  bool is_supported_ = false;
  bool was_unexplained_ = false;
};

}  // namespace gpuadmit::probe
