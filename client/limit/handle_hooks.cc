// Hooks for cuMemCreate, whose memory lasts until its handle is released and its last mapping gone.
// A handle without a block is on the host or imported, and so not this process's to count.
#include "client/limit/allocations.h"

namespace gpuadmit::limit {
namespace {

// Without memory for the record, the block stays charged for good.
void hold(CUmemGenericAllocationHandle handle, Kind kind, std::uint64_t key, Bytes length = 0,
          CUcontext context = nullptr) {
  Record* block = find(Kind::kBlock, handle);
  if (block != nullptr) {
    ++block->holds;
  }
  if (auto* record = make<Record>(kind, key)) {
    record->context = context;
    record->block = block;
    record->length = length;
    remember(record);
  }
}

// One call may unmap several that lie side by side.
Record* take_mappings(CUdeviceptr start, Bytes length) {
  Record* taken = nullptr;
  Bytes done = 0;
  for (Record* one = nullptr;
       done < length && (one = take(Kind::kMapping, start + done)) != nullptr;) {
    done = saturating_add(done, one->length);
    one->next = std::exchange(taken, one);
  }
  const auto lies_in = [](const Record& one, const Record& range) {
    return one.kind == Kind::kMapping && one.key - range.key < range.length;
  };
  return done >= length ? taken : take_all({.key = start, .length = length}, lies_in, taken);
}

// Single tiles are not followed: a handle that was mapped into an array lasts as long as that.
CUresult map_tiles(auto real, CUarrayMapInfo* list, unsigned count, CUstream stream) {
  GPUADMIT_CUDA_TRY(real(list, count, stream));
  for (const CUarrayMapInfo* tiles = list; tiles != list + count; ++tiles) {
    const CUmemGenericAllocationHandle handle = tiles->memHandle.memHandle;
    const std::uint64_t key = key_of(tiles->resource.array);
    const Record* array = find(Kind::kArray, key);
    Record* known = find(Kind::kTiles, key);
    while (known != nullptr && known->block != find(Kind::kBlock, handle)) {
      known = find(Kind::kTiles, key, known);
    }
    if (tiles->memOperationType == CU_MEM_OPERATION_TYPE_MAP && array != nullptr &&
        known == nullptr) {
      hold(handle, Kind::kTiles, key, 0, array->context);
    }
  }
  return CUDA_SUCCESS;
}

}  // namespace

extern "C" {

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t size,
                     const CUmemAllocationProp* prop, unsigned long long flags) {
  const auto call = [&] { return GPUADMIT_REAL(cuMemCreate)(handle, size, prop, flags); };
  if (!is_limited() || prop == nullptr || is_on_host(prop->location)) {
    return call();
  }
  Place place;
  GPUADMIT_CUDA_TRY(place_of_location(prop->location, place));
  GPUADMIT_CUDA_TRY(allocate(Kind::kBlock, place.gpu, nullptr, size, handle, call));
  hold(*handle, Kind::kHandle, *handle);
  return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* addr) {
  GPUADMIT_CUDA_TRY(GPUADMIT_REAL(cuMemRetainAllocationHandle)(handle, addr));
  hold(*handle, Kind::kHandle, *handle);
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  Record* taken = take(Kind::kHandle, handle);
  return finish_freeing(taken, GPUADMIT_REAL(cuMemRelease)(handle));
}

CUresult cuMemMap(CUdeviceptr ptr, std::size_t size, std::size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  GPUADMIT_CUDA_TRY(GPUADMIT_REAL(cuMemMap)(ptr, size, offset, handle, flags));
  hold(handle, Kind::kMapping, ptr, size);
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr ptr, std::size_t size) {
  Record* taken = take_mappings(ptr, size);
  return finish_freeing(taken, GPUADMIT_REAL(cuMemUnmap)(ptr, size));
}

CUresult cuMemMapArrayAsync(CUarrayMapInfo* mapInfoList, unsigned count, CUstream hStream) {
  return map_tiles(GPUADMIT_REAL(cuMemMapArrayAsync), mapInfoList, count, hStream);
}
CUresult cuMemMapArrayAsync_ptsz(CUarrayMapInfo* mapInfoList, unsigned count, CUstream hStream) {
  return map_tiles(GPUADMIT_REAL(cuMemMapArrayAsync_ptsz), mapInfoList, count, hStream);
}

}  // extern "C"

}  // namespace gpuadmit::limit
