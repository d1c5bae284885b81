#include "daemon/probe/nvml_driver.h"

#include <algorithm>
#include <array>
#include <vector>

#include "core/device/selector.h"
#include "os/files.h"
#include "os/procfs.h"

#define GPUADMIT_NVML(...) GPUADMIT_CALL(library_, NVML_ERROR_FUNCTION_NOT_FOUND, __VA_ARGS__)

namespace gpuadmit::probe {
namespace {

using TextBuffer = std::array<char, 128>;
constexpr unsigned kTextLength = sizeof(TextBuffer) - 1;

// These results mean that the driver lacks the function or the fact, not that the device is
// failing.
bool unsupported(nvmlReturn_t result) {
  return result == NVML_ERROR_NOT_SUPPORTED || result == NVML_ERROR_FUNCTION_NOT_FOUND ||
         result == NVML_ERROR_NO_PERMISSION || result == NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
}

bool is_fault(nvmlReturn_t result) {
  return result == NVML_ERROR_GPU_IS_LOST || result == NVML_ERROR_RESET_REQUIRED;
}

std::string describe(nvmlReturn_t result) {
  switch (result) {
    case NVML_ERROR_GPU_IS_LOST:
      return "the GPU is lost (GPU_IS_LOST)";
    case NVML_ERROR_RESET_REQUIRED:
      return "the GPU needs a reset (RESET_REQUIRED)";
    case NVML_ERROR_DRIVER_NOT_LOADED:
      return "the NVIDIA driver is not loaded";
    case NVML_ERROR_LIB_RM_VERSION_MISMATCH:
      return "the driver library does not match the loaded kernel module (LIB_RM_VERSION_MISMATCH)";
    case NVML_ERROR_NO_PERMISSION:
      return "the daemon may not open /dev/nvidia*";
    case NVML_ERROR_FUNCTION_NOT_FOUND:
      return "libnvidia-ml.so.1 lacks a function that every supported driver has";
    default:
      return cat("NVML error ", static_cast<int>(result));
  }
}

// Keeps the worst result of the calls about one device.
template <class Message>
struct Outcome {
  Message& message;

  // Reads an optional fact.
  bool known(nvmlReturn_t result) const {
    if (is_fault(result)) {
      fail(result);
    }
    return result == NVML_SUCCESS;
  }
  // Reads a figure that decisions rest on, so any error but a lack of support fails the reading.
  bool needed(nvmlReturn_t result) const {
    if (result != NVML_SUCCESS && !unsupported(result)) {
      fail(result);
    }
    return result == NVML_SUCCESS;
  }
  void fail(nvmlReturn_t result) const {
    if (!message.failure().fault()) {
      message.mutable_failure()->set_message(describe(result));
      message.mutable_failure()->set_fault(is_fault(result));
    }
  }
};

}  // namespace

std::unique_ptr<NvmlDriver> NvmlDriver::start(Hello& hello) {
  const auto library = os::Library::open("libnvidia-ml.so.1");
  if (!library) {
    hello.set_library_absent(true);
    hello.set_problem(cat("no NVIDIA driver is installed (", library.error().message, ")"));
    return nullptr;
  }
  auto driver = std::make_unique<NvmlDriver>(*library);
  const os::Library& library_ = *library;  // the name that the macro uses
  unsigned count = 0;
  nvmlReturn_t result = GPUADMIT_NVML(nvmlInit_v2);
  if (result == NVML_SUCCESS) {
    result = GPUADMIT_NVML(nvmlDeviceGetCount_v2, &count);
  }
  if (result != NVML_SUCCESS) {
    hello.set_problem(describe(result));
    return nullptr;
  }
  hello.set_count(count);
  if (TextBuffer text{};
      GPUADMIT_NVML(nvmlSystemGetDriverVersion, text.data(), kTextLength) == NVML_SUCCESS) {
    hello.set_driver_version(printable(text.data()));
  }
  if (int version = 0; GPUADMIT_NVML(nvmlSystemGetCudaDriverVersion, &version) == NVML_SUCCESS) {
    hello.set_cuda_version(cat(version / 1000, ".", version % 1000 / 10));
  }
  hello.set_host_total_bytes(driver->host_memory().value_or(HostMemory{}).total);
  if (GPUADMIT_NVML(nvmlEventSetCreate, &driver->events_) != NVML_SUCCESS) {
    driver->events_ = nullptr;
  }
  return driver;
}

std::optional<unsigned> NvmlDriver::count() const {
  unsigned count = 0;
  return GPUADMIT_NVML(nvmlDeviceGetCount_v2, &count) == NVML_SUCCESS ? std::optional(count)
                                                                      : std::nullopt;
}

std::optional<NvmlDriver::HostMemory> NvmlDriver::host_memory() const {
  HostMemory host;
  if (GPUADMIT_CALL(library_, false, gpuadmitHostMemory, &host.total, &host.available)) {
    return host;
  }
  const auto text = os::read_file("/proc/meminfo");
  const auto bytes = [&](std::string_view key) -> std::optional<Bytes> {
    const std::string_view value = text ? os::field_of(*text, key) : "";
    const auto kib = parse_integer<Bytes>(value.substr(0, value.find(' ')));
    return kib ? std::optional(*kib * kKiB) : std::nullopt;
  };
  const auto total = bytes("MemTotal");
  const auto available = bytes("MemAvailable");
  return total && available ? std::optional(HostMemory{*total, *available}) : std::nullopt;
}

// Where only the first version answers, `version` comes back 0 and the reserve is unknown.
nvmlReturn_t NvmlDriver::memory(nvmlDevice_t device, nvmlMemory_v2_t& out) const {
  out = {.version = nvmlMemory_v2};
  nvmlReturn_t result = GPUADMIT_NVML(nvmlDeviceGetMemoryInfo_v2, device, &out);
  if (unsupported(result)) {
    nvmlMemory_t first{};
    result = GPUADMIT_NVML(nvmlDeviceGetMemoryInfo, device, &first);
    out = {.total = first.total, .free = first.free};
  }
  return result == NVML_SUCCESS && out.total == 0 ? NVML_ERROR_NOT_SUPPORTED : result;
}

// Succeeds if the compute list could be read. A process on several lists has one figure.
nvmlReturn_t NvmlDriver::processes(nvmlDevice_t device, std::map<unsigned, Bytes>& out) const {
  using List = decltype(nvmlDeviceGetComputeRunningProcesses_v2);
  const auto read_list = [&](std::string_view kind) {
    // Drivers 535.43 to 535.86 write oversized entries from _v3, so it is only the second choice.
    std::string name = cat("nvmlDeviceGet", kind, "RunningProcesses_v2");
    std::vector<nvmlProcessInfo_v2_t> entries;
    unsigned count = 32;
    nvmlReturn_t result = NVML_ERROR_INSUFFICIENT_SIZE;
    for (int tries = 0; tries < 8 && result == NVML_ERROR_INSUFFICIENT_SIZE; ++tries) {
      count *= 2;
      entries.assign(2 * std::size_t{count}, {});
      result = library_.call<List>(name.c_str(), NVML_ERROR_FUNCTION_NOT_FOUND, device, &count,
                                   entries.data());
      if (result == NVML_ERROR_FUNCTION_NOT_FOUND && name.back() == '2') {
        name.back() = '3';
        result = NVML_ERROR_INSUFFICIENT_SIZE;
      }
    }
    entries.resize(result == NVML_SUCCESS ? count : 0);
    for (const nvmlProcessInfo_v2_t& entry : entries) {
      const Bytes bytes = entry.usedGpuMemory == kMaxBytes ? 0 : entry.usedGpuMemory;
      out[entry.pid] = std::max(out[entry.pid], bytes);
    }
    return result;
  };
  const nvmlReturn_t compute = read_list("Compute");
  for (const std::string_view kind : {"Graphics", "MPSCompute"}) {
    if (const nvmlReturn_t result = read_list(kind); is_fault(result)) {
      return result;
    }
  }
  return compute;
}

bool NvmlDriver::register_events(nvmlDevice_t device) const {
  constexpr unsigned long long kXids = nvmlEventTypeXidCriticalError;
  unsigned long long supported = 0;
  return has_events() &&
         GPUADMIT_NVML(nvmlDeviceGetSupportedEventTypes, device, &supported) == NVML_SUCCESS &&
         (supported & kXids) != 0 &&
         GPUADMIT_NVML(nvmlDeviceRegisterEvents, device, kXids, events_) == NVML_SUCCESS;
}

nvmlDevice_t NvmlDriver::open(unsigned index, Opened& opened) const {
  const Outcome<Opened> outcome{opened};
  nvmlDevice_t device = nullptr;
  if (const nvmlReturn_t result = GPUADMIT_NVML(nvmlDeviceGetHandleByIndex_v2, index, &device);
      result != NVML_SUCCESS) {
    outcome.fail(result);
    return nullptr;
  }
  if (TextBuffer text{};
      outcome.needed(GPUADMIT_NVML(nvmlDeviceGetUUID, device, text.data(), kTextLength)) &&
      text[0] != 0) {
    opened.set_uuid(printable(text.data()));
  }
  if (TextBuffer text{};
      outcome.known(GPUADMIT_NVML(nvmlDeviceGetName, device, text.data(), kTextLength)) &&
      text[0] != 0) {
    opened.set_name(printable(text.data()));
  }
  if (nvmlPciInfo_t pci{}; outcome.known(GPUADMIT_NVML(nvmlDeviceGetPciInfo_v3, device, &pci))) {
    if (const auto address = core::normal_pci_address(pci.busId)) {
      opened.set_pci_address(*address);
    }
  }
  if (unsigned minor = 0; outcome.known(GPUADMIT_NVML(nvmlDeviceGetMinorNumber, device, &minor))) {
    opened.set_minor_number(minor);
  }
  if (int major = 0, minor = 0;
      outcome.known(GPUADMIT_NVML(nvmlDeviceGetCudaComputeCapability, device, &major, &minor))) {
    opened.set_compute_capability(cat(major, ".", minor));
  }
  if (unsigned current = 0, pending = 0;
      outcome.known(GPUADMIT_NVML(nvmlDeviceGetMigMode, device, &current, &pending))) {
    opened.set_mig_mode(current == NVML_DEVICE_MIG_ENABLE);
  }
  if (nvmlMemory_v2_t figures{}; outcome.needed(memory(device, figures))) {
    opened.set_total_bytes(figures.total);
    if (figures.version != 0) {
      opened.set_reserved_bytes(figures.reserved);
    }
  }
  std::map<unsigned, Bytes> listed;
  opened.set_lists_processes(outcome.known(processes(device, listed)));
  opened.set_reports_xids(register_events(device));
  return opened.has_failure() ? nullptr : device;
}

std::map<unsigned, Bytes> NvmlDriver::read(nvmlDevice_t device, bool unified,
                                           Reading& reading) const {
  const Outcome<Reading> outcome{reading};
  // Free memory is read before and after the process list, and the smaller figure is kept, so that
  // memory which is allocated or freed in between counts as used.
  const auto read_free = [&] {
    std::optional<Bytes> free;
    if (nvmlMemory_v2_t figures{}; outcome.needed(memory(device, figures))) {
      free = figures.free;
    }
    if (unified) {
      free = host_memory().value_or(HostMemory{}).available;
    }
    if (free && (!reading.has_free_bytes() || *free < reading.free_bytes())) {
      reading.set_free_bytes(*free);
    }
  };
  std::map<unsigned, Bytes> listed;
  read_free();
  outcome.needed(processes(device, listed));
  read_free();

  if (nvmlFieldValue_t field{.fieldId = NVML_FI_DEV_GET_GPU_RECOVERY_ACTION};
      outcome.known(GPUADMIT_NVML(nvmlDeviceGetFieldValues, device, 1, &field)) &&
      outcome.known(field.nvmlReturn)) {
    reading.set_recovery_action(field.valueType == NVML_VALUE_TYPE_UNSIGNED_LONG_LONG
                                    ? static_cast<unsigned>(field.value.ullVal)
                                    : field.value.uiVal);
  }
  if (unsigned long long energy = 0;
      outcome.known(GPUADMIT_NVML(nvmlDeviceGetTotalEnergyConsumption, device, &energy))) {
    reading.set_energy_millijoules(energy);
  }
  if (nvmlEnableState_t mode{};
      outcome.known(GPUADMIT_NVML(nvmlDeviceGetPersistenceMode, device, &mode))) {
    reading.set_persistence_mode(mode == NVML_FEATURE_ENABLED);
  }
  return listed;
}

nvmlReturn_t NvmlDriver::wait_for_event(nvmlEventData_t& event, unsigned timeout_ms) const {
  return GPUADMIT_NVML(nvmlEventSetWait_v2, events_, &event, timeout_ms);
}

}  // namespace gpuadmit::probe
