// The stand-in libcuda.so.1: the simulated machine's GPUs, and the process's bytes on each.
#include <algorithm>
#include <cstring>

#include "core/base/text.h"
#include "daemon/sim/cuda_session.h"

namespace gpuadmit::sim {
namespace {

struct Session {
  std::vector<std::uint32_t> gpus;  // by CUDA's ordinal
  std::vector<os::Fd> files;
  std::map<CUdevice, std::uint32_t> slots;  // in the machine's contexts
  std::uint64_t next_address = kChunk;
  bool is_forked = false;  // as with the real driver, such a child cannot use CUDA
};

Session& session() { return lasting<Session>(); }

std::uint32_t gpu_of(CUdevice device) {
  return session().gpus.at(static_cast<std::size_t>(device));
}

// As with drivers before 570, a process that sees an instance sees nothing else.
std::vector<std::uint32_t> only_one_instance(const std::vector<std::uint32_t>& gpus) {
  const auto instance = std::ranges::find_if(gpus, is_instance);
  return instance == gpus.end() ? gpus : std::vector{*instance};
}

std::vector<std::uint32_t> enumerate(Machine& machine) {
  const auto& gpus = machine.state().gpus;
  std::vector<std::uint32_t> all;
  for (const std::uint32_t gpu : machine.present()) {
    const std::vector<std::uint32_t> parts =
        gpus.at(gpu).mig ? machine.instances_of(gpu) : std::vector{gpu};
    all.insert(all.end(), parts.begin(), gpus.at(gpu).lost ? parts.begin() : parts.end());
  }
  std::ranges::stable_sort(all, {},
                           [&](std::uint32_t gpu) { return gpus.at(gpu).pci_address.str(); });
  if (os::environment_variable("CUDA_DEVICE_ORDER") != "PCI_BUS_ID") {
    std::ranges::stable_sort(all, std::greater<>(),
                             [&](std::uint32_t gpu) { return gpus.at(gpu).sm_count; });
  }
  std::vector<std::uint32_t> numbered = only_one_instance(all);
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible == nullptr) {
    return numbered;
  }
  std::vector<std::uint32_t> chosen;
  for (const std::string_view entry : split(visible, ",")) {
    const auto ordinal = parse_integer<std::size_t>(entry);
    const auto named = std::ranges::find_if(all, [&](std::uint32_t gpu) {
      return ordinal ? *ordinal < numbered.size() && numbered[*ordinal] == gpu
                     : gpus.at(gpu).uuid.str().starts_with(entry);
    });
    if (named == all.end()) {
      break;
    }
    chosen.push_back(*named);
  }
  return only_one_instance(chosen);
}

}  // namespace

CUresult with_cuda(const std::function<CUresult()>& body) {
  if (session().gpus.empty() || session().is_forked) {
    return CUDA_ERROR_NOT_INITIALIZED;
  }
  const std::scoped_lock lock(*Machine::current());
  return body();
}

CUresult with_device(CUdevice device, const std::function<CUresult(const Gpu&)>& body) {
  return with_cuda([&] {
    return static_cast<std::size_t>(device) < session().gpus.size() ? body(gpu_at(device))
                                                                    : CUDA_ERROR_INVALID_DEVICE;
  });
}

CUresult resize(CUdevice device, Bytes from, Bytes to) {
  if (from == to) {
    return CUDA_SUCCESS;
  }
  Machine& machine = *Machine::current();
  const auto own = session().slots.find(device);
  if (own == session().slots.end()) {
    if (!machine.admits_context(gpu_of(device))) {
      return CUDA_ERROR_DEVICE_UNAVAILABLE;
    }
    const auto slot = machine.make_context(gpu_of(device), to, Listing::kCompute);
    return slot ? give(&session().slots[device], *slot) : CUDA_ERROR_OUT_OF_MEMORY;
  }
  const Bytes bytes = saturating_add(machine.state().contexts.at(own->second).bytes - from, to);
  if (bytes == 0) {
    machine.end_context(session().slots.extract(own).mapped());
    return CUDA_SUCCESS;
  }
  return machine.resize_context(own->second, bytes) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

void note_work(CUdevice device) {
  if (const auto own = session().slots.find(device); own != session().slots.end()) {
    Machine::current()->state().contexts.at(own->second).works_until_ms = Machine::now_ms();
  }
}

const Gpu& gpu_at(CUdevice device) { return Machine::current()->state().gpus.at(gpu_of(device)); }

Bytes free_on(CUdevice device) { return Machine::current()->free_bytes(gpu_of(device)); }

std::uint64_t new_address(Bytes bytes) {
  return std::exchange(session().next_address, session().next_address + round_up(bytes, 512));
}

extern "C" {

CUresult cuInit(unsigned /*Flags*/) {
  Machine* machine = Machine::current();
  if (machine == nullptr) {
    return CUDA_ERROR_NO_DEVICE;
  }
  const std::scoped_lock lock(*machine);
  if (session().is_forked) {
    return CUDA_ERROR_NOT_INITIALIZED;
  }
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
    pthread_atfork(nullptr, nullptr, [] { session().is_forked = true; });
    for (const std::uint32_t gpu : session().gpus) {
      session().files.push_back(machine->open_device(gpu));
    }
  }
  return session().gpus.empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return with_device(0, [&](const Gpu&) { return give(count, session().gpus.size()); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return with_device(ordinal, [&](const Gpu&) { return give(device, ordinal); });
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice dev) {
  return with_device(dev, [&](const Gpu& gpu) {
    std::string digits = gpu.uuid.str().substr(4);
    std::erase(digits, '-');
    for (std::size_t i = 0; i < sizeof(uuid->bytes); ++i) {
      give(&uuid->bytes[i], parse_integer<int>(digits.substr(2 * i, 2), 16).value_or(0));
    }
    return CUDA_SUCCESS;
  });
}

CUresult cuDeviceGetPCIBusId(char* pciBusId, int len, CUdevice dev) {
  return with_device(dev, [&](const Gpu& gpu) {
    std::strncpy(pciBusId, gpu.pci_address.characters.data(), static_cast<std::size_t>(len));
    return CUDA_SUCCESS;
  });
}

CUresult cuDeviceTotalMem_v2(std::size_t* bytes, CUdevice dev) {
  return with_device(dev, [&](const Gpu& gpu) { return give(bytes, gpu.cuda_total); });
}

CUresult cuDeviceTotalMem(unsigned* bytes, CUdevice dev) {
  return with_device(
      dev, [&](const Gpu& gpu) { return give(bytes, std::min<Bytes>(gpu.cuda_total, ~0U)); });
}

CUresult cuDeviceGetAttribute(int* pi, CUdevice_attribute attrib, CUdevice dev) {
  return with_device(dev, [&](const Gpu& gpu) {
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

}  // extern "C"

}  // namespace gpuadmit::sim
