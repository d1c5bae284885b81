// What one process has of the stand-in libcuda.so.1, which the cuda_*.cc files make up.
#pragma once

// Every version of each function is declared under its own name.
#define __CUDA_API_VERSION_INTERNAL
#include <cuda.h>

#include <functional>
#include <map>

#include "daemon/sim/machine.h"

// CUDA's header leaves these for the library to define.
struct CUctx_st {
  CUdevice device = 0;
  int users = 0;
  std::map<std::uint64_t, gpuadmit::Bytes> allocations;  // by address, or by an array's handle
  gpuadmit::Bytes small_bytes = 0;                       // of those that share chunks
  gpuadmit::Bytes kernel_bytes = 0;
};

struct CUstream_st {
  CUcontext context = nullptr;
  CUgraph capture = nullptr;
};

namespace gpuadmit::sim {

inline constexpr Bytes kChunk = 2 * kMiB;

constexpr Bytes round_up(Bytes bytes, Bytes step) {
  return saturating_add(bytes, step - 1) / step * step;
}

// Runs `body` under the machine's lock, unless this process has not called cuInit.
CUresult with_cuda(const std::function<CUresult()>& body);
// These two fail where there is no such device, or no current context.
CUresult with_device(CUdevice device, const std::function<CUresult(const Gpu&)>& body);
CUresult with_context(const std::function<CUresult(CUctx_st&)>& body);
// For the null stream and CUDA's other special ones, one of the current context.
CUresult with_stream(CUstream stream, const std::function<CUresult(CUstream_st&)>& body);

// The rest need the lock.
// Changes one part of what the process has on a device. Fails where the memory is not there.
CUresult resize(CUdevice device, Bytes from, Bytes to);
void note_work(CUdevice device);
const Gpu& gpu_at(CUdevice device);
Bytes free_on(CUdevice device);
// A number for an address range or a handle, of which those of small sizes fit in 32 bits.
std::uint64_t new_address(Bytes bytes);
CUresult free_in(CUctx_st& context, std::uint64_t address);
// Whether it was the address of an allocation from a pool.
bool free_pooled(CUdeviceptr address);
// Pools give back what they keep beyond their thresholds.
void release_from_pools();

template <class T, class From>
CUresult give(T* out, From value) {
  if (out == nullptr) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  *out = static_cast<T>(value);
  return CUDA_SUCCESS;
}

// For state that must outlast the program's own destructors, which may call CUDA.
template <class T>
T& lasting() {
  static auto* const one = new T;
  return *one;
}

}  // namespace gpuadmit::sim
