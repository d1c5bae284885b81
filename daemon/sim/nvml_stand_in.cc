// A libnvidia-ml.so.1 that answers from the simulated machine.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <deque>
#include <set>
#include <thread>

#include "core/base/text.h"
#include "daemon/probe/nvml_api.h"
#include "daemon/sim/machine.h"

// NVML's header leaves these two for the library to define.
struct nvmlDevice_st {
  std::uint32_t gpu = 0;
  std::uint32_t epoch = 0;
  gpuadmit::os::Fd file;
};

struct nvmlEventSet_st {
  std::vector<nvmlDevice_t> devices;
  std::uint64_t seen = 0;
};

namespace gpuadmit::sim {
namespace {

struct Session {
  int users = 0;
  std::string driver_version;
  std::deque<nvmlDevice_st> handles;
};

Session& session() {
  static auto* const one = new Session;
  return *one;
}

bool is_lost(const State& state, nvmlDevice_t device) {
  const Gpu& gpu = state.gpus.at(device->gpu);
  return gpu.lost || !gpu.present || gpu.epoch != device->epoch;
}

template <class Body>
nvmlReturn_t with_machine(const char* function, Body body) {
  Machine* machine = Machine::current();
  if (machine == nullptr) {
    return NVML_ERROR_UNINITIALIZED;
  }
  const std::scoped_lock lock(*machine);
  if (session().users == 0) {
    return NVML_ERROR_UNINITIALIZED;
  }
  const bool unsupported = std::strstr(machine->state().not_supported.characters.data(),
                                       cat(" ", function, " ").c_str());
  return unsupported ? NVML_ERROR_NOT_SUPPORTED : body(*machine);
}

void hang_with(Machine& machine, const Gpu& gpu) {
  while (gpu.hung || machine.state().driver == Driver::kHung) {
    machine.wait_for_change(kForever);
  }
}

template <class Body>
nvmlReturn_t with_gpu(const char* function, nvmlDevice_t device, Body body) {
  return with_machine(function, [&](Machine& machine) {
    const Gpu& gpu = machine.state().gpus.at(device->gpu);
    hang_with(machine, gpu);
    return is_lost(machine.state(), device) ? NVML_ERROR_GPU_IS_LOST : body(machine, gpu);
  });
}

template <class T, class From>
nvmlReturn_t give(T* out, From value) {
  *out = static_cast<T>(value);
  return NVML_SUCCESS;
}

nvmlReturn_t give_text(char* out, unsigned length, const std::string& text) {
  if (text.size() >= length) {
    return NVML_ERROR_INSUFFICIENT_SIZE;
  }
  std::memcpy(out, text.c_str(), text.size() + 1);
  return NVML_SUCCESS;
}

nvmlReturn_t list(const char* function, nvmlDevice_t device, const std::set<Listing>& listings,
                  unsigned* count, nvmlProcessInfo_v2_t* out) {
  return with_gpu(function, device, [&](Machine& machine, const Gpu&) {
    const unsigned room = std::exchange(*count, 0);
    for (const auto& [pid, context] : machine.contexts_on(device->gpu, listings)) {
      if (pid != 0 && (*count)++ < room) {
        out[*count - 1] = {pid, context.listing == Listing::kUnknownSize ? ~0ULL : context.bytes,
                           ~0U, ~0U};
      }
    }
    return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
  });
}

nvmlReturn_t read_memory(const char* function, nvmlDevice_t device, nvmlMemory_v2_t& memory) {
  return with_gpu(function, device, [&](Machine& machine, const Gpu& gpu) {
    if (gpu.reset_required || gpu.nvml_total == 0) {
      return gpu.reset_required ? NVML_ERROR_RESET_REQUIRED : NVML_ERROR_NOT_SUPPORTED;
    }
    memory.total = gpu.nvml_total;
    memory.reserved = gpu.nvml_total - gpu.cuda_total;
    memory.free = machine.free_bytes(device->gpu);
    return give(&memory.used, gpu.cuda_total - memory.free);
  });
}

}  // namespace

extern "C" {

nvmlReturn_t nvmlInit_v2() {
  Machine* machine = Machine::current();
  if (machine == nullptr) {
    return NVML_ERROR_DRIVER_NOT_LOADED;
  }
  std::this_thread::sleep_for(machine->state().init_time);
  const std::scoped_lock lock(*machine);
  hang_with(*machine, {});
  if (const Driver driver = machine->state().driver; driver != Driver::kLoaded) {
    return driver == Driver::kMismatched ? NVML_ERROR_LIB_RM_VERSION_MISMATCH
                                         : NVML_ERROR_DRIVER_NOT_LOADED;
  }
  ++session().users;
  session().driver_version = machine->state().driver_version.str();
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlInitWithFlags(unsigned /*flags*/) { return nvmlInit_v2(); }

nvmlReturn_t nvmlShutdown() {
  return with_machine(__func__, [](Machine&) {
    if (--session().users == 0) {
      session().handles.clear();
    }
    return NVML_SUCCESS;
  });
}

nvmlReturn_t nvmlSystemGetDriverVersion(char* version, unsigned length) {
  return with_machine(
      __func__, [&](Machine&) { return give_text(version, length, session().driver_version); });
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion(int* cudaDriverVersion) {
  return with_machine(__func__, [&](Machine& machine) {
    const std::int32_t version = machine.state().cuda_version;
    return version == 0 ? NVML_ERROR_LIBRARY_NOT_FOUND : give(cudaDriverVersion, version);
  });
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned* deviceCount) {
  return with_machine(
      __func__, [&](Machine& machine) { return give(deviceCount, machine.present().size()); });
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t* device) {
  return with_machine(__func__, [&](Machine& machine) {
    const std::vector<std::uint32_t> present = machine.present();
    if (index >= present.size()) {
      return NVML_ERROR_INVALID_ARGUMENT;
    }
    const Gpu& gpu = machine.state().gpus.at(present[index]);
    hang_with(machine, gpu);
    if (gpu.lost) {
      return NVML_ERROR_GPU_IS_LOST;
    }
    session().handles.push_back({present[index], gpu.epoch, machine.open_device(present[index])});
    return give(device, &session().handles.back());
  });
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char* name, unsigned length) {
  return with_gpu(__func__, device, [&](Machine&, const Gpu& gpu) {
    return give_text(name, length, gpu.name.str());
  });
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char* uuid, unsigned length) {
  return with_gpu(__func__, device, [&](Machine&, const Gpu& gpu) {
    return give_text(uuid, length, gpu.uuid.str());
  });
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t* pci) {
  return with_gpu(__func__, device, [&](Machine&, const Gpu& gpu) {
    const std::string address = gpu.pci_address.str();
    const auto part = [parts = split(address, ":.")](std::size_t i) {
      return parse_integer<unsigned>(parts.at(i), 16).value_or(0);
    };
    *pci = {.domain = part(0), .bus = part(1), .device = part(2)};
    std::snprintf(pci->busId, sizeof(pci->busId), "%08X:%02X:%02X.0", part(0), part(1), part(2));
    return NVML_SUCCESS;
  });
}

nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t device, unsigned* minorNumber) {
  return with_gpu(__func__, device,
                  [&](Machine&, const Gpu&) { return give(minorNumber, device->gpu); });
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int* major, int* minor) {
  return with_gpu(__func__, device, [&](Machine&, const Gpu& gpu) {
    give(major, gpu.capability.major);
    return give(minor, gpu.capability.minor);
  });
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned* currentMode,
                                  unsigned* pendingMode) {
  return with_gpu(__func__, device, [&](Machine&, const Gpu& gpu) {
    const bool has_mig = gpu.mig || (gpu.capability.major >= 8 && gpu.capability.minor == 0);
    give(pendingMode, gpu.mig);
    return has_mig ? give(currentMode, gpu.mig) : NVML_ERROR_NOT_SUPPORTED;
  });
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t* memory) {
  return memory->version == nvmlMemory_v2 ? read_memory(__func__, device, *memory)
                                          : NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t* memory) {
  nvmlMemory_v2_t split{};
  const nvmlReturn_t result = read_memory(__func__, device, split);
  *memory = {split.total, split.free, split.used + split.reserved};
  return result;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v2(nvmlDevice_t device, unsigned* infoCount,
                                                     nvmlProcessInfo_v2_t* infos) {
  return list(__func__, device,
              {Listing::kCompute, Listing::kComputeAndGraphics, Listing::kUnknownSize}, infoCount,
              infos);
}

nvmlReturn_t nvmlDeviceGetGraphicsRunningProcesses_v2(nvmlDevice_t device, unsigned* infoCount,
                                                      nvmlProcessInfo_v2_t* infos) {
  return list(__func__, device, {Listing::kComputeAndGraphics}, infoCount, infos);
}

nvmlReturn_t nvmlDeviceGetMPSComputeRunningProcesses_v2(nvmlDevice_t device, unsigned* infoCount,
                                                        nvmlProcessInfo_v2_t* infos) {
  return list(__func__, device, {Listing::kMps}, infoCount, infos);
}

nvmlReturn_t nvmlDeviceGetPersistenceMode(nvmlDevice_t device, nvmlEnableState_t* mode) {
  return with_gpu(__func__, device,
                  [&](Machine&, const Gpu& gpu) { return give(mode, gpu.persistence_mode); });
}

nvmlReturn_t nvmlDeviceGetTotalEnergyConsumption(nvmlDevice_t device, unsigned long long* energy) {
  return with_gpu(__func__, device, [&](Machine&, const Gpu& gpu) {
    constexpr std::int64_t kIdleWatts = 70;
    return give(energy, (Machine::now_ms() - gpu.powered_at_ms) * kIdleWatts);
  });
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int valuesCount,
                                      nvmlFieldValue_t* values) {
  return with_gpu(__func__, device, [&](Machine& machine, const Gpu& gpu) {
    while (gpu.samples_hang) {
      machine.wait_for_change(kForever);
    }
    for (nvmlFieldValue_t* field = values; field != values + valuesCount; ++field) {
      field->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
      field->nvmlReturn = field->fieldId == NVML_FI_DEV_GET_GPU_RECOVERY_ACTION
                              ? give(&field->value.uiVal, gpu.recovery_action)
                              : NVML_ERROR_NOT_SUPPORTED;
    }
    return NVML_SUCCESS;
  });
}

nvmlReturn_t nvmlDeviceGetSupportedEventTypes(nvmlDevice_t device, unsigned long long* eventTypes) {
  return with_gpu(__func__, device, [&](Machine&, const Gpu&) {
    return give(eventTypes, nvmlEventTypeXidCriticalError);
  });
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t* set) {
  return with_machine(__func__, [&](Machine& machine) {
    return give(set, new nvmlEventSet_st{.seen = machine.state().xid_count});
  });
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long eventTypes,
                                      nvmlEventSet_t set) {
  return with_gpu(__func__, device, [&](Machine&, const Gpu&) {
    if (eventTypes != nvmlEventTypeXidCriticalError) {
      return NVML_ERROR_NOT_SUPPORTED;
    }
    set->devices.push_back(device);
    return NVML_SUCCESS;
  });
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t* data, unsigned timeoutms) {
  return with_machine(__func__, [&](Machine& machine) {
    const State& state = machine.state();
    const std::int64_t deadline = Machine::now_ms() + timeoutms;
    while (true) {
      while (set->seen < state.xid_count) {
        const Xid& xid = state.xids.at(set->seen++ % state.xids.size());
        const auto device = std::ranges::find(set->devices, xid.gpu, &nvmlDevice_st::gpu);
        if (device != set->devices.end()) {
          return give(data, nvmlEventData_t{*device, nvmlEventTypeXidCriticalError, xid.number});
        }
      }
      if (std::ranges::any_of(set->devices, [&](auto* one) { return is_lost(state, one); })) {
        return NVML_ERROR_GPU_IS_LOST;
      }
      const std::int64_t left = deadline - Machine::now_ms();
      if (left <= 0) {
        return NVML_ERROR_TIMEOUT;
      }
      machine.wait_for_change(Duration(left));
    }
  });
}

bool gpuadmitHostMemory(unsigned long long* total, unsigned long long* available) {
  return with_machine(__func__, [&](Machine& machine) {
           give(total, machine.state().host_total);
           return give(available, machine.host_available());
         }) == NVML_SUCCESS;
}

}  // extern "C"

}  // namespace gpuadmit::sim
