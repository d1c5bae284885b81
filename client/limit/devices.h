// Which GPU of the grant a call is for. Each fails, with the driver's status, as that call would.
#pragma once

#include "client/limit/driver.h"

namespace gpuadmit::limit {

struct Place {
  CUdevice device = 0;
  std::size_t gpu = 0;  // in the grant, or kUngranted
};

CUresult place_of_device(CUdevice device, Place& place);
CUresult place_of_context(Place& place);  // the current one
CUresult place_of_stream(CUstream stream, Place& place);
// For a location that is not on the host.
CUresult place_of_location(const CUmemLocation& location, Place& place);
bool is_on_host(const CUmemLocation& location);

// To a function whose name ends in _ptsz, null is the per-thread stream. This names that outright.
inline CUstream per_thread(CUstream stream) {
  return stream == nullptr ? CU_STREAM_PER_THREAD : stream;  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace gpuadmit::limit
