// A libcuda.so.1 that enumerates the simulated machine's GPUs and allocates on them.
#include <cuda.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "core/base/text.h"
#include "daemon/sim/machine.h"

// CUDA's header leaves this for the library to define.
struct CUctx_st {
  std::uint32_t slot = 0;
  int users = 0;
  std::map<CUdeviceptr, gpuadmit::Bytes> allocations;
};

namespace gpuadmit::sim {
namespace {

constexpr Bytes kChunk = 2 * kMiB;

struct Session {
  std::vector<std::uint32_t> gpus;  // by CUDA's ordinal
  std::vector<os::Fd> files;
  std::map<CUdevice, CUctx_st> contexts;
  CUcontext current = nullptr;
  CUdeviceptr next_address = kChunk;
};

Session& session() {
  static auto* const one = new Session;
  return *one;
}

std::vector<std::uint32_t> enumerate(Machine& machine) {
  const auto& gpus = machine.state().gpus;
  std::vector<std::uint32_t> all = machine.present();
  std::erase_if(all, [&](std::uint32_t gpu) { return gpus.at(gpu).lost || gpus.at(gpu).mig; });
  std::ranges::sort(all, {}, [&](std::uint32_t gpu) { return gpus.at(gpu).pci_address.str(); });
  if (os::environment_variable("CUDA_DEVICE_ORDER") != "PCI_BUS_ID") {
    std::ranges::stable_sort(all, std::greater<>(),
                             [&](std::uint32_t gpu) { return gpus.at(gpu).sm_count; });
  }
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible == nullptr) {
    return all;
  }
  std::vector<std::uint32_t> chosen;
  for (const std::string_view entry : split(visible, ",")) {
    const auto named = std::ranges::find_if(all, [&](const std::uint32_t& gpu) {
      return entry.starts_with("GPU-") ? gpus.at(gpu).uuid.str().starts_with(entry)
                                       : parse_integer<std::ptrdiff_t>(entry) == &gpu - all.data();
    });
    if (named == all.end()) {
      break;
    }
    chosen.push_back(*named);
  }
  return chosen;
}

template <class Body>
CUresult with_device(CUdevice device, Body body) {
  if (session().gpus.empty()) {
    return CUDA_ERROR_NOT_INITIALIZED;
  }
  if (device < 0 || static_cast<std::size_t>(device) >= session().gpus.size()) {
    return CUDA_ERROR_INVALID_DEVICE;
  }
  Machine& machine = *Machine::current();
  const std::scoped_lock lock(machine);
  const std::uint32_t gpu = session().gpus[static_cast<std::size_t>(device)];
  return body(machine, gpu, machine.state().gpus.at(gpu));
}

template <class Body>
CUresult with_context(Body body) {
  if (session().current == nullptr || session().current->users == 0) {
    return CUDA_ERROR_INVALID_CONTEXT;
  }
  Machine& machine = *Machine::current();
  const std::scoped_lock lock(machine);
  return body(machine, *session().current, machine.state().contexts.at(session().current->slot));
}

template <class T, class From>
CUresult give(T* out, From value) {
  *out = static_cast<T>(value);
  return CUDA_SUCCESS;
}

}  // namespace

extern "C" {

CUresult cuInit(unsigned /*Flags*/) {
  Machine* machine = Machine::current();
  if (machine == nullptr) {
    return CUDA_ERROR_NO_DEVICE;
  }
  const std::scoped_lock lock(*machine);
  const State& state = machine->state();
  // It opens every GPU, so one that hangs stops it.
  while (state.driver == Driver::kHung || std::ranges::any_of(state.gpus, &Gpu::hung)) {
    machine->wait_for_change(kForever);
  }
  if (state.driver == Driver::kMismatched) {
    return CUDA_ERROR_SYSTEM_DRIVER_MISMATCH;
  }
  if (session().gpus.empty() && state.driver == Driver::kLoaded && state.cuda_version != 0) {
    session().gpus = enumerate(*machine);
    for (const std::uint32_t gpu : session().gpus) {
      session().files.push_back(machine->open_device(gpu));
    }
  }
  return session().gpus.empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return with_device(0, [&](auto&&...) { return give(count, session().gpus.size()); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return with_device(ordinal, [&](auto&&...) { return give(device, ordinal); });
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice dev) {
  return with_device(dev, [&](Machine&, std::uint32_t, const Gpu& gpu) {
    std::string digits = gpu.uuid.str().substr(4);
    std::erase(digits, '-');
    for (std::size_t i = 0; i < sizeof(uuid->bytes); ++i) {
      give(&uuid->bytes[i], parse_integer<int>(digits.substr(2 * i, 2), 16).value_or(0));
    }
    return CUDA_SUCCESS;
  });
}

CUresult cuDeviceGetPCIBusId(char* pciBusId, int len, CUdevice dev) {
  return with_device(dev, [&](Machine&, std::uint32_t, const Gpu& gpu) {
    std::strncpy(pciBusId, gpu.pci_address.characters.data(), static_cast<std::size_t>(len));
    return CUDA_SUCCESS;
  });
}

CUresult cuDeviceTotalMem_v2(std::size_t* bytes, CUdevice dev) {
  return with_device(
      dev, [&](Machine&, std::uint32_t, const Gpu& gpu) { return give(bytes, gpu.cuda_total); });
}

CUresult cuDeviceGetAttribute(int* pi, CUdevice_attribute attrib, CUdevice dev) {
  return with_device(dev, [&](Machine&, std::uint32_t, const Gpu& gpu) {
    switch (attrib) {
      case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        return give(pi, gpu.capability.major);
      case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
        return give(pi, gpu.capability.minor);
      case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
        return give(pi, gpu.sm_count);
      case CU_DEVICE_ATTRIBUTE_INTEGRATED:
        return give(pi, gpu.integrated);
      default:
        return CUDA_ERROR_INVALID_VALUE;
    }
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* pctx, CUdevice dev) {
  return with_device(dev, [&](Machine& machine, std::uint32_t index, const Gpu& gpu) {
    CUctx_st& context = session().contexts[dev];
    if (context.users == 0) {
      const auto slot = machine.make_context(index, gpu.context_bytes, Listing::kCompute);
      if (!slot) {
        return CUDA_ERROR_OUT_OF_MEMORY;
      }
      context = {.slot = *slot};
    }
    ++context.users;
    return give(pctx, &context);
  });
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice dev) {
  return with_device(dev, [&](Machine& machine, std::uint32_t, const Gpu&) {
    CUctx_st& context = session().contexts[dev];
    if (context.users == 0) {
      return CUDA_ERROR_INVALID_CONTEXT;
    }
    if (--context.users == 0) {
      machine.end_context(context.slot);
    }
    return CUDA_SUCCESS;
  });
}

CUresult cuCtxSetCurrent(CUcontext ctx) { return give(&session().current, ctx); }

CUresult cuCtxSynchronize() {
  return with_context([](auto&&...) { return CUDA_SUCCESS; });
}

CUresult cuMemAlloc_v2(CUdeviceptr* dptr, std::size_t bytesize) {
  return with_context([&](Machine& machine, CUctx_st& own, const Context& context) {
    const Bytes bytes = saturating_add(bytesize, kChunk - 1) / kChunk * kChunk;
    if (!machine.resize_context(own.slot, saturating_add(context.bytes, bytes))) {
      return CUDA_ERROR_OUT_OF_MEMORY;
    }
    own.allocations[session().next_address] = bytes;
    return give(dptr, std::exchange(session().next_address, session().next_address + bytes));
  });
}

CUresult cuMemFree_v2(CUdeviceptr dptr) {
  return with_context([&](Machine& machine, CUctx_st& own, const Context& context) {
    const auto freed = own.allocations.extract(dptr);
    return freed && machine.resize_context(own.slot, context.bytes - freed.mapped())
               ? CUDA_SUCCESS
               : CUDA_ERROR_INVALID_VALUE;
  });
}

CUresult cuMemsetD8_v2(CUdeviceptr dstDevice, unsigned char /*uc*/, std::size_t N) {
  return with_context([&](Machine&, const CUctx_st& own, const Context&) {
    const auto found = own.allocations.find(dstDevice);
    return found != own.allocations.end() && N <= found->second ? CUDA_SUCCESS
                                                                : CUDA_ERROR_INVALID_VALUE;
  });
}

}  // extern "C"

}  // namespace gpuadmit::sim
