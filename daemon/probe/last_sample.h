// Turns one device's readings into the ledger's samples.
#pragma once

#include <string>

#include "core/device/sample.h"

namespace gpuadmit::probe {

class Reading;

class LastSample {
 public:
  // The result lasts until the next call.
  const core::Sample& update(const Reading& reading, std::uint64_t serial);

 private:
  core::Sample sample_;
  std::string processes_;  // from which those of the sample were parsed
};

}  // namespace gpuadmit::probe
