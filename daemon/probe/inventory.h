// Joins what NVML and CUDA said into one list of devices.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/device/capacity.h"
#include "daemon/probe/probe.pb.h"

namespace gpuadmit::probe {

struct Found {
  std::uint32_t index = 0;  // NVML's. An instance has that of its parent.
  core::DeviceId id;        // its UUID, else its PCI address, else "index:N"
  std::string problem;      // empty where it is open
  bool fault = false;       // the problem is GPU_IS_LOST or RESET_REQUIRED
  core::DiscoveredDevice device;
  bool shows_all_instances = false;  // one that is not listed has been destroyed
};

// The GPUs in PCI order, and then the MIG instances.
using Inventory = std::vector<Found>;
using OpenedGpus = std::vector<std::optional<Opened>>;  // by NVML's index; nothing: no answer

// A GPU instance goes by the UUID of its first compute instance, unless another `is_known`.
Inventory make_inventory(const Hello& hello, const OpenedGpus& devices, const Cuda& cuda,
                         const std::function<bool(const core::DeviceId&)>& is_known);
// CUDA is asked only about whole GPUs, since it would take a process for each instance.
bool cuda_knows_all(const Cuda& cuda, const OpenedGpus& devices);
// Drivers before 570 hide the whole GPUs from CUDA while it sees an instance. So beside a GPU in
// MIG mode this is their UUIDs, and otherwise it is empty.
std::string visible_to_cuda(const OpenedGpus& devices);

}  // namespace gpuadmit::probe
