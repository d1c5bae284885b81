// Joins what NVML and CUDA said into one list of devices.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/device/capacity.h"
#include "core/device/sample.h"
#include "daemon/probe/probe.pb.h"

namespace gpuadmit::probe {

struct Found {
  std::uint32_t index = 0;  // NVML's
  core::DeviceId id;        // its UUID, else its PCI address, else "index:N"
  std::string problem;      // empty where it is open
  bool fault = false;       // the problem is GPU_IS_LOST or RESET_REQUIRED
  core::DiscoveredDevice device;
};

// In PCI order.
using Inventory = std::vector<Found>;

// `devices` is by NVML's index, with nothing for one that has not answered.
Inventory make_inventory(const Hello& hello, const std::vector<std::optional<Opened>>& devices,
                         const Cuda& cuda);
const CudaDevice* find_in(const Cuda& cuda, const Opened& device);
core::Sample sample_of(const Reading& reading);

}  // namespace gpuadmit::probe
