#include "client/limit/pools.h"

#include "client/limit/environment.h"
#include "client/limit/lock.h"
#include "client/limit/records.h"

namespace gpuadmit::limit {
namespace {

// A lock for each GPU, so that a driver call that waits on one holds up no thread of another.
struct Pools {
  Mutex mutex;
  Pool* first = nullptr;
  std::atomic<bool> has_any = false;
};
std::array<Pools, kUngranted + 1> pools;

// While any thread captures a graph, a call that is not the program's must not spoil the capture.
class RelaxedCapture {
 public:
  RelaxedCapture() { exchange_mode(); }
  ~RelaxedCapture() { exchange_mode(); }

 private:
  void exchange_mode() { GPUADMIT_REAL(cuThreadExchangeStreamCaptureMode)(&mode_); }

  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// Where the driver does not say, the charge stands.
Bytes reserved_by(const Pool& pool) {
  cuuint64_t bytes = pool.charged;
  if (pool.handle == nullptr) {
    GPUADMIT_REAL(cuDeviceGetGraphMemAttribute)
    (pool.place.device, CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, &bytes);
  } else if (!pool.is_destroyed) {
    GPUADMIT_REAL(cuMemPoolGetAttribute)(pool.handle, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &bytes);
  }
  return bytes;
}

// Graphs share their memory, so all of it may serve the next in the same stream.
Bytes spare_in(const Pool& pool) {
  cuuint64_t used = pool.handle == nullptr ? 0 : pool.charged;
  if (pool.handle != nullptr) {
    GPUADMIT_REAL(cuMemPoolGetAttribute)(pool.handle, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, &used);
  }
  return saturating_sub(pool.charged, used);
}

bool set_charge(Pool& pool, Bytes bytes) {
  if (bytes > pool.charged && !charge(pool.place.gpu, {bytes - pool.charged})) {
    return false;
  }
  uncharge(pool.place.gpu, {saturating_sub(std::exchange(pool.charged, bytes), bytes)});
  return true;
}

void remeasure(std::size_t gpu, bool after_trimming) {
  if (!pools[gpu].has_any) {
    return;
  }
  const Lock lock(pools[gpu].mutex);
  const RelaxedCapture relaxed;
  for (Pool* pool = pools[gpu].first; pool != nullptr; pool = pool->next) {
    if (after_trimming && pool->handle == nullptr) {
      GPUADMIT_REAL(cuDeviceGraphMemTrim)(pool->place.device);
    } else if (after_trimming && !pool->is_destroyed) {
      GPUADMIT_REAL(cuMemPoolTrimTo)(pool->handle, 0);
    }
    set_charge(*pool, std::min(pool->charged, reserved_by(*pool)));
  }
}

// Nothing where the limit forbids it. How much a pool will grow is the driver's secret, so the
// least is charged first, and the call is undone if the rest then does not fit.
std::optional<CUresult> try_draw(Pool& pool, const Draw& draw, bool counts_on_spare) {
  {
    const Lock lock(pools[pool.place.gpu].mutex);
    const RelaxedCapture relaxed;
    const Bytes before = pool.charged;
    const Bytes spare = spare_in(pool);
    if (spare == 0) {
      pool.stream = draw.stream;
    } else if (pool.handle == nullptr && pool.stream != draw.stream) {
      pool.stream.reset();
    }
    const Bytes growth =
        saturating_sub(draw.bytes, counts_on_spare && pool.stream == draw.stream ? spare : 0);
    if (!set_charge(pool, saturating_add(before, growth))) {
      return std::nullopt;
    }
    if (const CUresult result = draw.call(draw); result != CUDA_SUCCESS) {
      set_charge(pool, before);
      return result;
    }
    const Bytes reserved = reserved_by(pool);
    if (set_charge(pool, reserved)) {
      ++pool.holds;
      return CUDA_SUCCESS;
    }
    overcharge(pool.place.gpu, reserved - std::exchange(pool.charged, reserved));
    pool.stream.reset();
  }
  if (draw.undo != nullptr) {
    draw.undo(draw);
  }
  synchronize(draw.stream);
  return std::nullopt;
}

}  // namespace

Pool* pool_for(CUmemoryPool handle, Place place) {
  Pools& own = pools[place.gpu];
  const Lock lock(own.mutex);
  Pool** link = &own.first;
  while (*link != nullptr && ((*link)->handle != handle || (*link)->is_destroyed)) {
    link = &(*link)->next;
  }
  own.has_any = true;
  return *link != nullptr ? *link : *link = make<Pool>(handle, place);
}

CUresult draw_from(Pool& pool, const Draw& draw) {
  for (const bool counts_on_spare : {true, false}) {
    if (const std::optional<CUresult> result = try_draw(pool, draw, counts_on_spare)) {
      return *result;
    }
    trim_pools(pool.place.gpu);
  }
  return refuse(pool.place.gpu, draw.bytes);
}

void drop_hold(Pool& pool) {
  Pools& own = pools[pool.place.gpu];
  const Lock lock(own.mutex);
  if (--pool.holds == 0) {
    Pool** link = &own.first;
    while (*link != &pool) {
      link = &(*link)->next;
    }
    *link = pool.next;
    set_charge(pool, 0);
    std::free(&pool);
  }
}

void note_free(Pool& pool, CUstream stream) {
  const Lock lock(pools[pool.place.gpu].mutex);
  if (pool.stream != stream) {
    pool.stream.reset();
  }
}

void synchronize(CUstream stream) {
  const RelaxedCapture relaxed;
  GPUADMIT_REAL(cuStreamSynchronize)(stream);
}

// Its memory stays, and can no longer be measured, until its last allocation is freed.
CUresult destroy(Pool& pool) {
  {
    const Lock lock(pools[pool.place.gpu].mutex);
    GPUADMIT_CUDA_TRY(GPUADMIT_REAL(cuMemPoolDestroy)(pool.handle));
    pool.is_destroyed = true;
  }
  drop_hold(pool);
  return CUDA_SUCCESS;
}

void trim_pools(std::size_t gpu) { remeasure(gpu, true); }

void remeasure_pools() {
  for (std::size_t gpu = 0; gpu < environment().gpu_count; ++gpu) {
    remeasure(gpu, false);
  }
}

void reset_pools_in_child() {
  for (Pools& own : pools) {
    new (&own) Pools;
  }
}

}  // namespace gpuadmit::limit
