// The driver's own functions, behind the hooks.
#pragma once

#include <optional>

#include "core/base/units.h"

// Every version of each function is declared under its own name.
#define __CUDA_API_VERSION_INTERNAL
#include <cuda.h>
#include <nvml.h>
#if CUDA_VERSION < 13000
extern "C" {
CUresult cuCtxSynchronize_v2(CUcontext ctx);
CUresult cuMemGetDefaultMemPool(CUmemoryPool* pool, CUmemLocation* at, CUmemAllocationType type);
CUresult cuMemGetMemPool(CUmemoryPool* pool, CUmemLocation* at, CUmemAllocationType type);
}
#endif

// clang-format off
#define GPUADMIT_HOOKS(X) \
  X(cuInit) X(cuGetProcAddress) X(cuGetProcAddress_v2) \
  X(cuMemAlloc) X(cuMemAlloc_v2) X(cuMemAllocPitch) X(cuMemAllocPitch_v2) X(cuMemAllocManaged) \
  X(cuMemFree) X(cuMemFree_v2) \
  X(cuArrayCreate) X(cuArrayCreate_v2) X(cuArray3DCreate) X(cuArray3DCreate_v2) X(cuArrayDestroy) \
  X(cuMipmappedArrayCreate) X(cuMipmappedArrayDestroy) \
  X(cuCtxDestroy) X(cuCtxDestroy_v2) X(cuCtxDetach) \
  X(cuDevicePrimaryCtxRelease) X(cuDevicePrimaryCtxRelease_v2) \
  X(cuDevicePrimaryCtxReset) X(cuDevicePrimaryCtxReset_v2) \
  X(cuMemCreate) X(cuMemRelease) X(cuMemRetainAllocationHandle) X(cuMemMap) X(cuMemUnmap) \
  X(cuMemMapArrayAsync) X(cuMemMapArrayAsync_ptsz) \
  X(cuMemAllocAsync) X(cuMemAllocAsync_ptsz) X(cuMemFreeAsync) X(cuMemFreeAsync_ptsz) \
  X(cuMemAllocFromPoolAsync) X(cuMemAllocFromPoolAsync_ptsz) \
  X(cuMemPoolCreate) X(cuMemGetDefaultMemPool) X(cuMemGetMemPool) \
  X(cuMemPoolTrimTo) X(cuMemPoolDestroy) \
  X(cuCtxSynchronize) X(cuCtxSynchronize_v2) X(cuEventSynchronize) \
  X(cuStreamSynchronize) X(cuStreamSynchronize_ptsz) \
  X(cuGraphInstantiate) X(cuGraphInstantiate_v2) X(cuGraphInstantiateWithFlags) \
  X(cuGraphInstantiateWithParams) X(cuGraphInstantiateWithParams_ptsz) \
  X(cuGraphUpload) X(cuGraphUpload_ptsz) X(cuGraphLaunch) X(cuGraphLaunch_ptsz) \
  X(cuGraphExecDestroy) X(cuDeviceGraphMemTrim) \
  X(cuMemGetInfo) X(cuMemGetInfo_v2) X(cuDeviceTotalMem) X(cuDeviceTotalMem_v2) \
  X(nvmlDeviceGetMemoryInfo) X(nvmlDeviceGetMemoryInfo_v2)

// Those that the hooks only call.
#define GPUADMIT_HELPERS(X) \
  X(cuDeviceGetCount) X(cuDeviceGetUuid_v2) X(cuDeviceGetMemPool) X(cuDeviceGetDefaultMemPool) \
  X(cuDevicePrimaryCtxGetState) X(cuDevicePrimaryCtxRetain) \
  X(cuCtxGetCurrent) X(cuCtxGetDevice) X(cuCtxPushCurrent_v2) X(cuCtxPopCurrent_v2) \
  X(cuStreamGetCtx) X(cuStreamIsCapturing) X(cuThreadExchangeStreamCaptureMode) \
  X(cuMemPoolGetAttribute) X(cuDeviceGetGraphMemAttribute) \
  X(cuGraphGetNodes) X(cuGraphNodeGetType) X(cuGraphChildGraphNodeGetGraph) \
  X(cuGraphMemAllocNodeGetParams) X(cuGraphMemFreeNodeGetParams) \
  X(nvmlDeviceGetUUID)
// clang-format on

// The driver's function of that name, as in GPUADMIT_REAL(cuMemFree_v2)(address).
#define GPUADMIT_REAL(name) \
  Real<decltype(::name)> { Function::name }

namespace gpuadmit::limit {

#define GPUADMIT_LISTED(name) name,
enum class Function { GPUADMIT_HOOKS(GPUADMIT_LISTED) GPUADMIT_HELPERS(GPUADMIT_LISTED) kCount };
#undef GPUADMIT_LISTED

// Null where its library is not loaded, or lacks it.
void* driver_function(Function function);
// For a call. Our exports hide those of stubs that would load the driver now, as TensorFlow's do.
void* load_driver_function(Function function);
// After a failed cuInit, the program may close that driver and try another.
void close_cuda();
const char* name_of(Function function);

using Dlsym = void* (*)(void*, const char*);
Dlsym libc_dlsym();

template <class Signature>
class Real;
template <class Result, class... Parameters>
class Real<Result(Parameters...)> {
 public:
  explicit Real(Function function) : function_(function) {}

  Result operator()(Parameters... arguments) const {
    if (auto* found =
            reinterpret_cast<Result (*)(Parameters...)>(load_driver_function(function_))) {
      return found(arguments...);
    }
    if constexpr (std::is_same_v<Result, CUresult>) {
      return CUDA_ERROR_NOT_SUPPORTED;
    } else {
      return NVML_ERROR_FUNCTION_NOT_FOUND;
    }
  }

 private:
  Function function_;
};

// Returns from the caller with the driver's status, unless that is success.
#define GPUADMIT_CUDA_TRY(call)                               \
  if (const CUresult tried = (call); tried != CUDA_SUCCESS) { \
    return tried;                                             \
  }

}  // namespace gpuadmit::limit
