#include "daemon/probe/nvml_driver.h"

#include "core/device/selector.h"
#include "daemon/probe/kernel_files.h"
#include "daemon/probe/nvml_instances.h"
#include "daemon/probe/nvml_memory.h"
#include "proto/fields.h"

namespace gpuadmit::probe {
namespace {

constexpr unsigned kMostGpus = 1024;

// Nothing for a type that cannot hold a recovery action.
std::optional<unsigned> whole_number_in(const nvmlFieldValue_t& field) {
  switch (field.valueType) {
    case NVML_VALUE_TYPE_UNSIGNED_INT:
      return field.value.uiVal;
    case NVML_VALUE_TYPE_UNSIGNED_LONG:
    case NVML_VALUE_TYPE_UNSIGNED_LONG_LONG:
    case NVML_VALUE_TYPE_SIGNED_LONG_LONG:
      return static_cast<unsigned>(field.value.ullVal);
    default:
      return std::nullopt;
  }
}

}  // namespace

std::unique_ptr<NvmlDriver> NvmlDriver::start(Hello& hello) {
  const auto library = os::Library::open("libnvidia-ml.so.1");
  if (!library) {
    hello.set_library_absent(true);
    hello.set_problem(cat("no NVIDIA driver is installed (", library.error().message, ")"));
    return nullptr;
  }
  auto driver = std::make_unique<NvmlDriver>(*library);
  const os::Library& nvml = *library;
  unsigned count = 0;
  nvmlReturn_t result = GPUADMIT_NVML(nvmlInit_v2);
  if (result == NVML_SUCCESS) {
    result = GPUADMIT_NVML(nvmlDeviceGetCount_v2, &count);
  }
  if (result != NVML_SUCCESS || count > kMostGpus) {
    hello.set_problem(result == NVML_SUCCESS ? cat("NVML counts ", count, " GPUs")
                                             : describe(result));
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
  hello.set_host_total_bytes(host_memory(nvml, "MemTotal"));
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

bool NvmlDriver::register_events(nvmlDevice_t device) const {
  constexpr unsigned long long kXids = nvmlEventTypeXidCriticalError;
  unsigned long long supported = 0;
  return has_events() &&
         GPUADMIT_NVML(nvmlDeviceGetSupportedEventTypes, device, &supported) == NVML_SUCCESS &&
         (supported & kXids) != 0 &&
         GPUADMIT_NVML(nvmlDeviceRegisterEvents, device, kXids, events_) == NVML_SUCCESS;
}

void NvmlDriver::describe_identity(nvmlDevice_t device, Opened& opened) const {
  const Outcome<Opened> outcome{opened};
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
  if (unsigned minor = 0; outcome.known(GPUADMIT_NVML(nvmlDeviceGetMinorNumber, device, &minor)) &&
                          !is_all_ones(minor)) {
    opened.set_minor_number(minor);
  }
  if (int major = 0, minor = 0;
      outcome.known(GPUADMIT_NVML(nvmlDeviceGetCudaComputeCapability, device, &major, &minor))) {
    opened.set_compute_capability(cat(major, ".", minor));
  }
}

nvmlReturn_t NvmlDriver::mig_mode(nvmlDevice_t device, bool& is_on) const {
  unsigned current = 0;
  unsigned pending = 0;
  const nvmlReturn_t result = GPUADMIT_NVML(nvmlDeviceGetMigMode, device, &current, &pending);
  is_on = current != NVML_DEVICE_MIG_DISABLE;
  return result;
}

nvmlDevice_t NvmlDriver::open(unsigned index, Opened& opened) const {
  const Outcome<Opened> outcome{opened};
  nvmlDevice_t device = nullptr;
  if (const nvmlReturn_t result = GPUADMIT_NVML(nvmlDeviceGetHandleByIndex_v2, index, &device);
      result != NVML_SUCCESS) {
    outcome.fail(result);
    return nullptr;
  }
  describe_identity(device, opened);
  describe_memory(nvml, device, opened);
  bool is_on = false;
  const nvmlReturn_t asked = mig_mode(device, is_on);
  if (outcome.needed(asked)) {
    opened.set_mig_mode(is_on);
  }
  if (opened.mig_mode() || asked == NVML_ERROR_NO_PERMISSION) {
    describe_instances(nvml, device, opened);
  }
  if (!opened.instances().empty()) {
    opened.set_mig_mode(true);
  }
  if (unsigned node = 0; GPUADMIT_NVML(nvmlDeviceGetNumaNodeId, device, &node) == NVML_SUCCESS) {
    opened.set_numa_node(node);
  }
  opened.set_reports_xids(register_events(device));
  return opened.has_failure() ? nullptr : device;
}

void NvmlDriver::read_health(nvmlDevice_t device, Reading& reading) const {
  const Outcome<Reading> outcome{reading};
  if (nvmlFieldValue_t field{.fieldId = NVML_FI_DEV_GET_GPU_RECOVERY_ACTION};
      outcome.known(GPUADMIT_NVML(nvmlDeviceGetFieldValues, device, 1, &field)) &&
      outcome.known(field.nvmlReturn)) {
    if (const auto action = whole_number_in(field); action && !is_all_ones(*action)) {
      reading.set_recovery_action(*action);
    }
  }
  if (unsigned long long energy = 0;
      outcome.known(GPUADMIT_NVML(nvmlDeviceGetTotalEnergyConsumption, device, &energy)) &&
      !is_all_ones(energy)) {
    reading.set_energy_millijoules(energy);
  }
  if (nvmlEnableState_t mode{};
      outcome.known(GPUADMIT_NVML(nvmlDeviceGetPersistenceMode, device, &mode))) {
    reading.set_persistence_mode(mode == NVML_FEATURE_ENABLED);
  }
}

void NvmlDriver::read(nvmlDevice_t device, const Opened& opened, bool unified, LastUses& last_uses,
                      Reading& reading) const {
  if (opened.mig_mode()) {
    read_instances(nvml, device, opened, last_uses, reading);
  } else {
    read_memory(nvml, {&device, 1}, opened, unified, last_uses, reading);
  }
  // Where the driver has no MIG it is asked again all the same, as it may only have failed to tell.
  if (bool is_on = false;
      mig_mode(device, is_on) == NVML_SUCCESS && is_on != GPUADMIT_GET(opened, mig_mode)) {
    note_change(reading, "its MIG mode");
  }
  read_health(device, reading);
}

nvmlReturn_t NvmlDriver::wait_for_event(nvmlEventData_t& event, unsigned timeout_ms) const {
  return GPUADMIT_NVML(nvmlEventSetWait_v2, events_, &event, timeout_ms);
}

}  // namespace gpuadmit::probe
