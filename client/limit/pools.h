// Memory pools, and each device's memory for graphs. They keep what is freed into them, so each is
// charged what the driver says that it has reserved, and its allocations nothing.
#pragma once

#include "client/limit/devices.h"

namespace gpuadmit::limit {

struct Pool {
  CUmemoryPool handle = nullptr;  // null for the graphs' memory
  Place place;
  Bytes charged = 0;
  std::size_t holds = 1;  // its allocations, and one until it is destroyed
  bool is_destroyed = false;
  // Set if one stream has freed all of its spare memory. Only that stream is sure to reuse it.
  std::optional<CUstream> stream;
  Pool* next = nullptr;
};

// Null where there is no memory.
Pool* pool_for(CUmemoryPool handle, Place place);

// A call that takes `bytes` from a pool, in a stream's order.
struct Draw {
  Bytes bytes = 0;
  CUstream stream = nullptr;
  CUresult (*call)(const Draw&) = nullptr;
  void (*undo)(const Draw&) = nullptr;
  CUdeviceptr* address = nullptr;
  void* source = nullptr;  // the pool or graph that the program named
};
CUresult draw_from(Pool& pool, const Draw& draw);
// An allocation that was drawn from it has been freed.
void drop_hold(Pool& pool);
void note_free(Pool& pool, CUstream stream);
CUresult destroy(Pool& pool);

// Waits for a stream, where the program did not ask for that.
void synchronize(CUstream stream);

// Has the GPU's pools give back what they do not use, as the driver does when memory runs out.
void trim_pools(std::size_t gpu);
// Lowers the charges to what the pools still have.
void remeasure_pools();

void reset_pools_in_child();

}  // namespace gpuadmit::limit
