// Which processes have run work on one GPU since the last reading.
#pragma once

#include "daemon/probe/nvml_calls.h"

namespace gpuadmit::probe {

class ActivityReader {
 public:
  // After the reading's processes have been listed and looked up.
  void read(const os::Library& nvml, nvmlDevice_t device, Reading& reading);

 private:
  unsigned long long last_seen_ = 0;  // the driver's time of its newest sample
  bool is_supported_ = false;
  bool was_unexplained_ = false;
};

}  // namespace gpuadmit::probe
