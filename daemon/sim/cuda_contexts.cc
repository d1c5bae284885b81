// The stand-in libcuda.so.1: contexts, streams and kernels. All work is done at once.
#include <cstring>
#include <deque>
#include <utility>

#include "daemon/sim/cuda_session.h"

namespace gpuadmit::sim {
namespace {

struct Contexts {
  std::map<CUdevice, CUctx_st> primary;
  std::deque<CUctx_st> made;
  std::deque<CUstream_st> streams;
};

// A thread's stack of contexts. It has no destructor, so it still serves while the process exits.
thread_local std::array<CUcontext, 16> stack;
thread_local std::size_t depth = 0;

CUcontext current() { return depth == 0 ? nullptr : stack.at(depth - 1); }

CUresult add_user(CUctx_st& context, CUdevice device, const Gpu& gpu, CUcontext* out) {
  if (const CUresult made = resize(device, 0, context.users == 0 ? gpu.context_bytes : 0);
      made != CUDA_SUCCESS) {
    return made;
  }
  context.device = device;
  ++context.users;
  return give(out, &context);
}

CUresult empty(CUctx_st& context) {
  while (!context.allocations.empty()) {
    free_in(context, context.allocations.begin()->first);
  }
  return CUDA_SUCCESS;
}

CUresult drop_user(CUctx_st& context, const Gpu& gpu) {
  if (context.users == 0) {
    return CUDA_ERROR_INVALID_CONTEXT;
  }
  if (--context.users == 0) {
    empty(context);
    resize(context.device, gpu.context_bytes + std::exchange(context.kernel_bytes, 0), 0);
  }
  return CUDA_SUCCESS;
}

CUresult release_primary(CUdevice device) {
  return with_device(
      device, [&](const Gpu& gpu) { return drop_user(lasting<Contexts>().primary[device], gpu); });
}

CUresult reset_primary(CUdevice device) {
  return with_device(device,
                     [&](const Gpu&) { return empty(lasting<Contexts>().primary[device]); });
}

CUresult destroy(CUcontext context) {
  if (context == nullptr) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  depth -= current() == context ? 1U : 0U;
  return with_device(context->device, [&](const Gpu& gpu) { return drop_user(*context, gpu); });
}

CUresult synchronize(CUstream stream) {
  return with_stream(stream, [](CUstream_st&) {
    release_from_pools();
    return CUDA_SUCCESS;
  });
}

}  // namespace

CUresult with_context(const std::function<CUresult(CUctx_st&)>& body) {
  return with_cuda([&] {
    return current() == nullptr || current()->users == 0 ? CUDA_ERROR_INVALID_CONTEXT
                                                         : body(*current());
  });
}

CUresult with_stream(CUstream stream, const std::function<CUresult(CUstream_st&)>& body) {
  constexpr std::uintptr_t kLastSpecial = 2;
  if (reinterpret_cast<std::uintptr_t>(stream) > kLastSpecial) {
    return with_cuda([&] { return body(*stream); });
  }
  return with_context([&](CUctx_st& context) {
    CUstream_st special{&context};
    return body(special);
  });
}

extern "C" {

CUresult cuDevicePrimaryCtxRetain(CUcontext* pctx, CUdevice dev) {
  return with_device(dev, [&](const Gpu& gpu) {
    return add_user(lasting<Contexts>().primary[dev], dev, gpu, pctx);
  });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice dev, unsigned* flags, int* active) {
  return with_device(dev, [&](const Gpu&) {
    give(flags, 0);
    return give(active, lasting<Contexts>().primary[dev].users > 0);
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice dev) { return release_primary(dev); }
CUresult cuDevicePrimaryCtxRelease_v2(CUdevice dev) { return release_primary(dev); }
CUresult cuDevicePrimaryCtxReset(CUdevice dev) { return reset_primary(dev); }
CUresult cuDevicePrimaryCtxReset_v2(CUdevice dev) { return reset_primary(dev); }

CUresult cuCtxCreate_v2(CUcontext* pctx, unsigned /*flags*/, CUdevice dev) {
  const CUresult result = with_device(dev, [&](const Gpu& gpu) {
    return add_user(lasting<Contexts>().made.emplace_back(), dev, gpu, pctx);
  });
  return result == CUDA_SUCCESS ? cuCtxPushCurrent_v2(*pctx) : result;
}

CUresult cuCtxDestroy(CUcontext ctx) { return destroy(ctx); }
CUresult cuCtxDestroy_v2(CUcontext ctx) { return destroy(ctx); }
CUresult cuCtxDetach(CUcontext ctx) { return destroy(ctx); }

CUresult cuCtxPushCurrent_v2(CUcontext ctx) { return give(&stack.at(depth++), ctx); }

CUresult cuCtxPopCurrent_v2(CUcontext* pctx) {
  if (depth == 0) {
    return CUDA_ERROR_INVALID_CONTEXT;
  }
  give(pctx, stack.at(--depth));
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext ctx) {
  depth -= depth > 0 ? 1U : 0U;
  return ctx == nullptr ? CUDA_SUCCESS : cuCtxPushCurrent_v2(ctx);
}

CUresult cuCtxGetCurrent(CUcontext* pctx) { return give(pctx, current()); }

CUresult cuCtxGetDevice(CUdevice* device) {
  return current() == nullptr ? with_context(nullptr) : give(device, current()->device);
}

CUresult cuStreamCreate(CUstream* phStream, unsigned /*Flags*/) {
  return with_context([&](CUctx_st& context) {
    return give(phStream, &lasting<Contexts>().streams.emplace_back(CUstream_st{&context}));
  });
}

CUresult cuStreamGetCtx(CUstream hStream, CUcontext* pctx) {
  return with_stream(hStream, [&](CUstream_st& stream) { return give(pctx, stream.context); });
}

// A module is its PTX text, and a function is where its name stands in that.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return with_context([&](CUctx_st&) { return give(module, const_cast<void*>(image)); });
}

CUresult cuModuleGetFunction(CUfunction* hfunc, CUmodule hmod, const char* name) {
  void* found = std::strstr(reinterpret_cast<char*>(hmod), name);
  return found == nullptr ? CUDA_ERROR_NOT_FOUND : give(hfunc, found);
}

CUresult cuLaunchKernel(CUfunction /*f*/, unsigned /*gridDimX*/, unsigned /*gridDimY*/,
                        unsigned /*gridDimZ*/, unsigned /*blockDimX*/, unsigned /*blockDimY*/,
                        unsigned /*blockDimZ*/, unsigned /*sharedMemBytes*/, CUstream /*hStream*/,
                        void** /*kernelParams*/, void** /*extra*/) {
  return with_context([](CUctx_st& context) {
    while (gpu_at(context.device).launches_hang) {
      Machine::current()->wait_for_change(kForever);
    }
    note_work(context.device);
    const Bytes bytes = gpu_at(context.device).kernel_bytes;
    const CUresult result = resize(context.device, context.kernel_bytes, bytes);
    return result == CUDA_SUCCESS ? give(&context.kernel_bytes, bytes) : result;
  });
}

CUresult cuCtxSynchronize() { return synchronize(nullptr); }
CUresult cuEventSynchronize(CUevent /*hEvent*/) { return synchronize(nullptr); }
CUresult cuStreamSynchronize(CUstream hStream) { return synchronize(hStream); }
CUresult cuStreamSynchronize_ptsz(CUstream hStream) { return synchronize(hStream); }

}  // extern "C"

}  // namespace gpuadmit::sim
