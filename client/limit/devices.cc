#include "client/limit/devices.h"

#include <cstdio>

#include "client/limit/environment.h"

namespace gpuadmit::limit {
namespace {

// Types of location, by number because the headers of CUDA 12 lack some.
constexpr int kHost = 2;
constexpr int kHostNumaCurrent = 4;
constexpr int kLocalityDomain = 6;  // the low byte of its id is the device

// By device, one more than its place in the grant, or 0 until that is known.
std::array<std::atomic<std::size_t>, 256> known;

}  // namespace

CUresult place_of_device(CUdevice device, Place& place) {
  const auto ordinal = static_cast<std::size_t>(device);
  if (ordinal >= known.size()) {
    return CUDA_ERROR_INVALID_DEVICE;
  }
  if (known[ordinal] == 0) {
    CUuuid uuid{};
    GPUADMIT_CUDA_TRY(GPUADMIT_REAL(cuDeviceGetUuid_v2)(&uuid, device));
    std::array<char, 40> digits{};
    char* end = digits.data();
    for (std::size_t i = 0; i < sizeof(uuid.bytes); ++i) {
      end += std::snprintf(end, 4, i >= 4 && i <= 10 && i % 2 == 0 ? "-%02x" : "%02x",
                           static_cast<unsigned char>(uuid.bytes[i]));
    }
    known[ordinal] = gpu_with_uuid(digits.data()) + 1;
  }
  place = {device, known[ordinal] - 1};
  return CUDA_SUCCESS;
}

CUresult place_of_context(Place& place) {
  CUdevice device = 0;
  GPUADMIT_CUDA_TRY(GPUADMIT_REAL(cuCtxGetDevice)(&device));
  return place_of_device(device, place);
}

CUresult place_of_stream(CUstream stream, Place& place) {
  CUcontext context = nullptr;
  GPUADMIT_CUDA_TRY(GPUADMIT_REAL(cuStreamGetCtx)(stream, &context));
  GPUADMIT_CUDA_TRY(GPUADMIT_REAL(cuCtxPushCurrent_v2)(context));
  const CUresult result = place_of_context(place);
  GPUADMIT_REAL(cuCtxPopCurrent_v2)(&context);
  return result;
}

// Managed memory may have no location, and then counts for the current device.
CUresult place_of_location(const CUmemLocation& location, Place& place) {
  if (location.type == CU_MEM_LOCATION_TYPE_DEVICE) {
    return place_of_device(location.id, place);
  }
  return static_cast<int>(location.type) == kLocalityDomain
             ? place_of_device(location.id & 0xff, place)
             : place_of_context(place);
}

bool is_on_host(const CUmemLocation& location) {
  const auto type = static_cast<int>(location.type);
  return type >= kHost && type <= kHostNumaCurrent;
}

}  // namespace gpuadmit::limit
