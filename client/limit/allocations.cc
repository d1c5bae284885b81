#include "client/limit/allocations.h"

#include "client/limit/pools.h"

// pthread_atfork is only a static wrapper around this. musl has neither this nor a driver.
extern "C" [[gnu::weak]] int __register_atfork(void (*)(), void (*)(), void (*)(), void*);

namespace gpuadmit::limit {
namespace {

// The driver packs small allocations into its chunks, and gives a larger one chunks of its own.
Bytes padding_of(Bytes bytes) {
  const Bytes step = bytes > kMiB ? 2 * kMiB : 512;
  return (step - bytes % step) % step;
}

// A child has none of its parent's GPU memory, and none of the threads that may hold our locks.
void reset_in_child() {
  reset_account_in_child();
  reset_pools_in_child();
  reset_records_in_child();
}

[[gnu::constructor]] void watch_forks() {
  if (is_limited() && &__register_atfork != nullptr) {
    __register_atfork(nullptr, nullptr, reset_in_child, nullptr);
  }
}

}  // namespace

void forget(Record* records) {
  while (Record* record = records) {
    records = record->next;
    uncharge(record->gpu, record->charged);
    if (record->kind == Kind::kAddress && record->pool != nullptr) {
      drop_hold(*record->pool);
    }
    if (Record* block = record->block; block != nullptr && --block->holds == 0) {
      take(block);
      forget(block);
    }
    std::free(record);
  }
}

Record* charged_record(Kind kind, std::size_t gpu, Bytes bytes) {
  const Size size{bytes, padding_of(bytes)};
  if (!charge(gpu, size)) {
    trim_pools(gpu);
    if (!charge(gpu, size)) {
      return nullptr;
    }
  }
  auto* record = make<Record>(kind, Bytes{0}, gpu, size);
  if (record == nullptr) {
    uncharge(gpu, size);
  }
  return record;
}

CUresult finish_freeing(Record* taken, CUresult result) {
  if (result == CUDA_SUCCESS) {
    forget(std::exchange(taken, nullptr));
  }
  while (taken != nullptr) {
    remember(std::exchange(taken, taken->next));
  }
  return result;
}

}  // namespace gpuadmit::limit
