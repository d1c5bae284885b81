// A share of a GPU as a size.
#pragma once

#include "core/grants/device.h"

namespace gpuadmit::core {

inline constexpr std::uint32_t kWholeShare = 1'000'000;

// So many millionths of the largest GPUs that suit the request, less its contexts. It is the same
// size wherever it lands, since a job needs no less on a smaller GPU. kMaxDeviceBytes, which never
// fits, where too few GPUs suit it.
Result<Bytes> size_of_share(const Devices& devices, const Request& request, std::uint32_t ppm);

}  // namespace gpuadmit::core
