// Resolves what a request leaves to the host, before it is tried: its size, and its devices.
#pragma once

#include "core/grants/device.h"

namespace gpuadmit::core {

inline constexpr std::uint32_t kWholeShare = 1'000'000;

// So many millionths of the largest GPUs that suit the request, less its contexts. It is the same
// size wherever it lands, since a job needs no less on a smaller GPU. kMaxDeviceBytes, which never
// fits, where too few GPUs suit it.
Result<Bytes> size_of_share(const Devices& devices, const Request& request, std::uint32_t ppm);

// Takes the MIG instances out of the devices that the request may use. Without `is_strict` they
// stay in where no whole GPU could grant.
void keep_to_whole_gpus(const Devices& devices, bool is_strict, Request& request);

// A request that adopts processes belongs on the devices where those use most.
void keep_to_adopted_devices(const Devices& devices, Request& request);

}  // namespace gpuadmit::core
