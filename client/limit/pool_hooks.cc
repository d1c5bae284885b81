// Hooks for allocation in a stream's order, and for the calls at which pools shrink.
#include "client/limit/allocations.h"
#include "client/limit/pools.h"

namespace gpuadmit::limit {
namespace {

// The record of a pool on the host has no Pool.
CUresult note_pool(CUmemoryPool handle, const Place* place) {
  auto* record = make<Record>(Kind::kPool, key_of(handle));
  Pool* pool = place == nullptr ? nullptr : pool_for(handle, *place);
  if (record == nullptr || (place != nullptr && pool == nullptr)) {
    std::free(record);
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  record->pool = pool;
  remember(record);
  return CUDA_SUCCESS;
}

// One that cannot be placed yet is placed by its first allocation.
CUresult note_pool_at(const CUmemLocation& location, CUmemAllocationType type, CUmemoryPool pool) {
  if (!is_limited() || find(Kind::kPool, key_of(pool)) != nullptr) {
    return CUDA_SUCCESS;
  }
  if (type == CU_MEM_ALLOCATION_TYPE_PINNED && is_on_host(location)) {
    return note_pool(pool, nullptr);
  }
  Place place;
  return place_of_location(location, place) == CUDA_SUCCESS ? note_pool(pool, &place)
                                                            : CUDA_SUCCESS;
}

// A pool that no hook has seen is some device's default, or else counts for the stream's device.
CUresult note_unknown_pool(CUmemoryPool handle, Place place) {
  int count = 0;
  GPUADMIT_CUDA_TRY(GPUADMIT_REAL(cuDeviceGetCount)(&count));
  for (int step = 0; step < count; ++step) {
    const CUdevice device = (place.device + step) % count;
    if (CUmemoryPool its = nullptr;
        GPUADMIT_REAL(cuDeviceGetDefaultMemPool)(&its, device) == CUDA_SUCCESS && its == handle) {
      GPUADMIT_CUDA_TRY(place_of_device(device, place));
      break;
    }
  }
  return note_pool(handle, &place);
}

// During a capture nothing is allocated: the call makes a graph's node.
CUresult allocate_async(Draw draw) {
  if (!is_limited()) {
    return draw.call(draw);
  }
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  GPUADMIT_CUDA_TRY(GPUADMIT_REAL(cuStreamIsCapturing)(draw.stream, &capture));
  if (capture != CU_STREAM_CAPTURE_STATUS_NONE || draw.bytes == 0) {
    return draw.call(draw);
  }
  Place place;
  GPUADMIT_CUDA_TRY(place_of_stream(draw.stream, place));
  auto* handle = static_cast<CUmemoryPool>(draw.source);
  if (handle == nullptr) {
    GPUADMIT_CUDA_TRY(GPUADMIT_REAL(cuDeviceGetMemPool)(&handle, place.device));
  }
  if (find(Kind::kPool, key_of(handle)) == nullptr) {
    GPUADMIT_CUDA_TRY(note_unknown_pool(handle, place));
  }
  Pool* pool = find(Kind::kPool, key_of(handle))->pool;
  if (pool == nullptr) {
    return draw.call(draw);
  }
  draw.undo = [](const Draw& made) { GPUADMIT_REAL(cuMemFreeAsync)(*made.address, made.stream); };
  GPUADMIT_CUDA_TRY(draw_from(*pool, draw));
  if (auto* record = make<Record>(Kind::kAddress, key_of(*draw.address))) {
    record->pool = pool;
    remember(record);
  }
  return CUDA_SUCCESS;
}

CUresult from_current_pool(const Draw& draw) {
  return GPUADMIT_REAL(cuMemAllocAsync)(draw.address, draw.bytes, draw.stream);
}

CUresult from_named_pool(const Draw& draw) {
  return GPUADMIT_REAL(cuMemAllocFromPoolAsync)(
      draw.address, draw.bytes, static_cast<CUmemoryPool>(draw.source), draw.stream);
}

// What came from cuMemAlloc is freed only when the stream is next synchronised, so that is done.
CUresult free_async(CUdeviceptr address, CUstream stream) {
  Record* record = take(Kind::kAddress, address);
  if (record != nullptr && record->pool != nullptr) {
    note_free(*record->pool, stream);
  }
  const CUresult result = GPUADMIT_REAL(cuMemFreeAsync)(address, stream);
  if (result == CUDA_SUCCESS && record != nullptr && record->pool == nullptr) {
    synchronize(stream);
  }
  return finish_freeing(record, result);
}

CUresult then_remeasure(CUresult result) {
  remeasure_pools();
  return result;
}

}  // namespace

extern "C" {

CUresult cuMemAllocAsync(CUdeviceptr* dptr, std::size_t bytesize, CUstream hStream) {
  return allocate_async({bytesize, hStream, from_current_pool, nullptr, dptr});
}
CUresult cuMemAllocAsync_ptsz(CUdeviceptr* dptr, std::size_t bytesize, CUstream hStream) {
  return cuMemAllocAsync(dptr, bytesize, per_thread(hStream));
}
CUresult cuMemAllocFromPoolAsync(CUdeviceptr* dptr, std::size_t bytesize, CUmemoryPool pool,
                                 CUstream hStream) {
  return allocate_async({bytesize, hStream, from_named_pool, nullptr, dptr, pool});
}
CUresult cuMemAllocFromPoolAsync_ptsz(CUdeviceptr* dptr, std::size_t bytesize, CUmemoryPool pool,
                                      CUstream hStream) {
  return cuMemAllocFromPoolAsync(dptr, bytesize, pool, per_thread(hStream));
}
CUresult cuMemFreeAsync(CUdeviceptr dptr, CUstream hStream) { return free_async(dptr, hStream); }
CUresult cuMemFreeAsync_ptsz(CUdeviceptr dptr, CUstream hStream) {
  return free_async(dptr, per_thread(hStream));
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* poolProps) {
  GPUADMIT_CUDA_TRY(GPUADMIT_REAL(cuMemPoolCreate)(pool, poolProps));
  return note_pool_at(poolProps->location, poolProps->allocType, *pool);
}
CUresult cuMemGetDefaultMemPool(CUmemoryPool* pool_out, CUmemLocation* location,
                                CUmemAllocationType type) {
  GPUADMIT_CUDA_TRY(GPUADMIT_REAL(cuMemGetDefaultMemPool)(pool_out, location, type));
  return note_pool_at(*location, type, *pool_out);
}
CUresult cuMemGetMemPool(CUmemoryPool* pool, CUmemLocation* location, CUmemAllocationType type) {
  GPUADMIT_CUDA_TRY(GPUADMIT_REAL(cuMemGetMemPool)(pool, location, type));
  return note_pool_at(*location, type, *pool);
}

CUresult cuMemPoolDestroy(CUmemoryPool pool) {
  Record* record = take_each(Kind::kPool, key_of(pool));
  return finish_freeing(record, record != nullptr && record->pool != nullptr
                                    ? destroy(*record->pool)
                                    : GPUADMIT_REAL(cuMemPoolDestroy)(pool));
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, std::size_t minBytesToKeep) {
  return then_remeasure(GPUADMIT_REAL(cuMemPoolTrimTo)(pool, minBytesToKeep));
}
CUresult cuDeviceGraphMemTrim(CUdevice device) {
  return then_remeasure(GPUADMIT_REAL(cuDeviceGraphMemTrim)(device));
}
CUresult cuCtxSynchronize() { return then_remeasure(GPUADMIT_REAL(cuCtxSynchronize)()); }
CUresult cuCtxSynchronize_v2(CUcontext ctx) {
  return then_remeasure(GPUADMIT_REAL(cuCtxSynchronize_v2)(ctx));
}
CUresult cuEventSynchronize(CUevent hEvent) {
  return then_remeasure(GPUADMIT_REAL(cuEventSynchronize)(hEvent));
}
CUresult cuStreamSynchronize(CUstream hStream) {
  return then_remeasure(GPUADMIT_REAL(cuStreamSynchronize)(hStream));
}
CUresult cuStreamSynchronize_ptsz(CUstream hStream) {
  return then_remeasure(GPUADMIT_REAL(cuStreamSynchronize_ptsz)(hStream));
}

}  // extern "C"

}  // namespace gpuadmit::limit
