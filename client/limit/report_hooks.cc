// Hooks that show the program a GPU the size of its grant.
#include "client/limit/account.h"
#include "client/limit/environment.h"
#include "client/limit/pools.h"

namespace gpuadmit::limit {
namespace {

// The first version of each call has 32 bits.
template <class Size>
void lower(Size* reported, Bytes most) {
  if (reported != nullptr) {
    *reported = static_cast<Size>(std::min<Bytes>(*reported, most));
  }
}

// A GPU outside the grant keeps its total, and has nothing free.
CUresult report(const Place& place, auto* free, auto* total) {
  remeasure_pools();
  const Room room = room_on(place.gpu);
  lower(free, room.free);
  lower(total, room.total > 0 ? room.total : kMaxBytes);
  return CUDA_SUCCESS;
}

CUresult get_info(auto real, auto* free, auto* total) {
  GPUADMIT_CUDA_TRY(real(free, total));
  if (!is_limited()) {
    return CUDA_SUCCESS;
  }
  Place place;
  GPUADMIT_CUDA_TRY(place_of_context(place));
  return report(place, free, total);
}

CUresult get_total(auto real, auto* total, CUdevice device) {
  GPUADMIT_CUDA_TRY(real(total, device));
  if (!is_limited()) {
    return CUDA_SUCCESS;
  }
  Place place;
  GPUADMIT_CUDA_TRY(place_of_device(device, place));
  return report(place, static_cast<Bytes*>(nullptr), total);
}

// NVML lists every GPU of the host, and those outside the grant stay as they are.
nvmlReturn_t get_nvml_info(auto real, nvmlDevice_t device, auto* memory) {
  const nvmlReturn_t result = real(device, memory);
  std::array<char, NVML_DEVICE_UUID_V2_BUFFER_SIZE> uuid{};
  if (result != NVML_SUCCESS || !is_limited() ||
      GPUADMIT_REAL(nvmlDeviceGetUUID)(device, uuid.data(), uuid.size()) != NVML_SUCCESS) {
    return result;
  }
  if (const std::size_t gpu = gpu_with_uuid(uuid.data()); gpu != kUngranted) {
    report({.gpu = gpu}, &memory->free, &memory->total);
    memory->used = memory->total - memory->free;
    if constexpr (requires { memory->reserved; }) {
      memory->reserved = 0;
    }
  }
  return result;
}

}  // namespace

extern "C" {

CUresult cuMemGetInfo_v2(std::size_t* free, std::size_t* total) {
  return get_info(GPUADMIT_REAL(cuMemGetInfo_v2), free, total);
}
CUresult cuMemGetInfo(unsigned* free, unsigned* total) {
  return get_info(GPUADMIT_REAL(cuMemGetInfo), free, total);
}
CUresult cuDeviceTotalMem_v2(std::size_t* bytes, CUdevice dev) {
  return get_total(GPUADMIT_REAL(cuDeviceTotalMem_v2), bytes, dev);
}
CUresult cuDeviceTotalMem(unsigned* bytes, CUdevice dev) {
  return get_total(GPUADMIT_REAL(cuDeviceTotalMem), bytes, dev);
}
nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t* memory) {
  return get_nvml_info(GPUADMIT_REAL(nvmlDeviceGetMemoryInfo), device, memory);
}
nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t* memory) {
  return get_nvml_info(GPUADMIT_REAL(nvmlDeviceGetMemoryInfo_v2), device, memory);
}

}  // extern "C"

}  // namespace gpuadmit::limit
