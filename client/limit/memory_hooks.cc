// Hooks for plain allocations, and for the contexts whose end frees them.
#include "client/limit/allocations.h"
#include "client/limit/pools.h"

namespace gpuadmit::limit {
namespace {

Bytes pitched(Bytes width, Bytes height) {
  constexpr Bytes kRowAlignment = 512;
  return saturating_mul(saturating_add(width, kRowAlignment - 1) / kRowAlignment * kRowAlignment,
                        height);
}

CUresult free_address(auto real, auto address) {
  Record* record = take(Kind::kAddress, address);
  const bool is_pooled = record != nullptr && record->pool != nullptr;
  const CUresult result = finish_freeing(record, real(address));
  if (is_pooled) {
    remeasure_pools();
  }
  return result;
}

// `call` may end the context, and `has_ended` then says whether it did. Memory of pools and of
// cuMemCreate belongs to no context, and stays.
CUresult end_context(CUcontext context, const auto& call, const auto& has_ended) {
  const Record like{.context = context, .serial = last_serial()};
  GPUADMIT_CUDA_TRY(call());
  if (context != nullptr && has_ended()) {
    forget(take_all(like, [](const Record& one, const Record& ended) {
      return one.context == ended.context && one.serial <= ended.serial;
    }));
    remeasure_pools();
  }
  return CUDA_SUCCESS;
}

CUresult destroy_context(auto real, CUcontext context) {
  return end_context(
      context, [&] { return real(context); }, [] { return true; });
}

bool is_active(CUdevice device) {
  unsigned flags = 0;
  int active = 0;
  return GPUADMIT_REAL(cuDevicePrimaryCtxGetState)(device, &flags, &active) == CUDA_SUCCESS &&
         active != 0;
}

CUresult end_primary(auto real, CUdevice device, bool is_reset) {
  CUcontext primary = nullptr;
  if (is_limited() && is_active(device) &&
      GPUADMIT_REAL(cuDevicePrimaryCtxRetain)(&primary, device) == CUDA_SUCCESS) {
    GPUADMIT_REAL(cuDevicePrimaryCtxRelease_v2)(device);
  }
  return end_context(
      primary, [&] { return real(device); }, [&] { return is_reset || !is_active(device); });
}

}  // namespace

extern "C" {

CUresult cuInit(unsigned Flags) {
  static std::atomic<bool> has_succeeded = false;
  const CUresult result = GPUADMIT_REAL(cuInit)(Flags);
  if (result == CUDA_SUCCESS) {
    has_succeeded = true;
    attach();
  } else if (!has_succeeded) {
    close_cuda();
  }
  return result;
}

CUresult cuMemAlloc_v2(CUdeviceptr* dptr, std::size_t bytesize) {
  return allocate_in_context(Kind::kAddress, bytesize, dptr,
                             [&] { return GPUADMIT_REAL(cuMemAlloc_v2)(dptr, bytesize); });
}

CUresult cuMemAlloc(CUdeviceptr_v1* dptr, unsigned bytesize) {
  return allocate_in_context(Kind::kAddress, bytesize, dptr,
                             [&] { return GPUADMIT_REAL(cuMemAlloc)(dptr, bytesize); });
}

// All of it may come to lie on the GPU.
CUresult cuMemAllocManaged(CUdeviceptr* dptr, std::size_t bytesize, unsigned flags) {
  return allocate_in_context(Kind::kAddress, bytesize, dptr, [&] {
    return GPUADMIT_REAL(cuMemAllocManaged)(dptr, bytesize, flags);
  });
}

CUresult cuMemAllocPitch_v2(CUdeviceptr* dptr, std::size_t* pPitch, std::size_t WidthInBytes,
                            std::size_t Height, unsigned ElementSizeBytes) {
  return allocate_in_context(Kind::kAddress, pitched(WidthInBytes, Height), dptr, [&] {
    return GPUADMIT_REAL(cuMemAllocPitch_v2)(dptr, pPitch, WidthInBytes, Height, ElementSizeBytes);
  });
}

CUresult cuMemAllocPitch(CUdeviceptr_v1* dptr, unsigned* pPitch, unsigned WidthInBytes,
                         unsigned Height, unsigned ElementSizeBytes) {
  return allocate_in_context(Kind::kAddress, pitched(WidthInBytes, Height), dptr, [&] {
    return GPUADMIT_REAL(cuMemAllocPitch)(dptr, pPitch, WidthInBytes, Height, ElementSizeBytes);
  });
}

CUresult cuMemFree_v2(CUdeviceptr dptr) { return free_address(GPUADMIT_REAL(cuMemFree_v2), dptr); }
CUresult cuMemFree(CUdeviceptr_v1 dptr) { return free_address(GPUADMIT_REAL(cuMemFree), dptr); }

CUresult cuCtxDestroy_v2(CUcontext ctx) {
  return destroy_context(GPUADMIT_REAL(cuCtxDestroy_v2), ctx);
}
CUresult cuCtxDestroy(CUcontext ctx) { return destroy_context(GPUADMIT_REAL(cuCtxDestroy), ctx); }

// The context must be the current one, and stops being so when its last user detaches.
CUresult cuCtxDetach(CUcontext ctx) {
  return end_context(
      ctx, [&] { return GPUADMIT_REAL(cuCtxDetach)(ctx); },
      [&] {
        CUcontext current = ctx;
        GPUADMIT_REAL(cuCtxGetCurrent)(&current);
        return current != ctx;
      });
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice dev) {
  return end_primary(GPUADMIT_REAL(cuDevicePrimaryCtxRelease_v2), dev, false);
}
CUresult cuDevicePrimaryCtxRelease(CUdevice dev) {
  return end_primary(GPUADMIT_REAL(cuDevicePrimaryCtxRelease), dev, false);
}
CUresult cuDevicePrimaryCtxReset_v2(CUdevice dev) {
  return end_primary(GPUADMIT_REAL(cuDevicePrimaryCtxReset_v2), dev, true);
}
CUresult cuDevicePrimaryCtxReset(CUdevice dev) {
  return end_primary(GPUADMIT_REAL(cuDevicePrimaryCtxReset), dev, true);
}

}  // extern "C"

}  // namespace gpuadmit::limit
