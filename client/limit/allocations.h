// The two halves of every hook: charge and then allocate; free and then uncharge. In that order
// the counters are never below the truth, wherever the process is killed.
#pragma once

#include "client/limit/devices.h"
#include "client/limit/environment.h"
#include "client/limit/records.h"

namespace gpuadmit::limit {

// Uncharges and frees a list of records, which may be empty.
void forget(Record* records);
inline void remember(Record* record) { forget(insert(record)); }
// A record that is charged for `bytes`, or null.
Record* charged_record(Kind kind, std::size_t gpu, Bytes bytes);

// `call` makes the allocation, and puts its address or handle in `out`.
template <class Key>
CUresult allocate(Kind kind, std::size_t gpu, CUcontext context, Bytes bytes, const Key* out,
                  const auto& call) {
  Record* record = charged_record(kind, gpu, bytes);
  if (record == nullptr) {
    return refuse(gpu, bytes);
  }
  const CUresult result = call();
  if (result != CUDA_SUCCESS) {
    forget(record);
    return result;
  }
  record->key = key_of(*out);
  record->context = context;
  remember(record);
  return result;
}

template <class Key>
CUresult allocate_in_context(Kind kind, Bytes bytes, const Key* out, const auto& call) {
  if (!is_limited()) {
    return call();
  }
  Place place;
  CUcontext context = nullptr;
  GPUADMIT_CUDA_TRY(place_of_context(place));
  GPUADMIT_CUDA_TRY(GPUADMIT_REAL(cuCtxGetCurrent)(&context));
  return allocate(kind, place.gpu, context, bytes, out, call);
}

// Records are taken out before the driver frees, since another thread may get the same key at once.
// This forgets them, or puts them back if `result` is a failure, and returns it.
CUresult finish_freeing(Record* taken, CUresult result);

}  // namespace gpuadmit::limit
