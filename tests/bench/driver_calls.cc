// The floor of an idle daemon: the NVML calls of its samples, and nothing else.
#include <array>
#include <chrono>
#include <thread>

#include "daemon/probe/nvml_calls.h"
#include "tests/bench/measures.h"

namespace gpuadmit::bench {
namespace {

void sample(const os::Library& nvml, nvmlDevice_t device) {
  constexpr unsigned kRoom = 64;
  std::array<nvmlProcessInfo_t, kRoom> processes;
  std::array<nvmlProcessUtilizationSample_t, kRoom> work;
  nvmlMemory_v2_t memory{.version = nvmlMemory_v2};
  std::array counts = {kRoom, kRoom, kRoom, kRoom};
  nvmlComputeMode_t compute_mode{};
  std::array<unsigned, 2> mig_modes{};
  nvmlFieldValue_t recovery{.fieldId = NVML_FI_DEV_GET_GPU_RECOVERY_ACTION};
  unsigned long long energy = 0;
  nvmlEnableState_t persistence{};
  nvmlUtilization_t rates{};
  const std::array results = {
      GPUADMIT_NVML(nvmlDeviceGetMemoryInfo_v2, device, &memory),
      GPUADMIT_NVML(nvmlDeviceGetComputeRunningProcesses_v3, device, &counts.at(0),
                    processes.data()),
      GPUADMIT_NVML(nvmlDeviceGetGraphicsRunningProcesses_v3, device, &counts.at(1),
                    processes.data()),
      GPUADMIT_NVML(nvmlDeviceGetMPSComputeRunningProcesses_v3, device, &counts.at(2),
                    processes.data()),
      GPUADMIT_NVML(nvmlDeviceGetComputeMode, device, &compute_mode),
      GPUADMIT_NVML(nvmlDeviceGetMigMode, device, &mig_modes.at(0), &mig_modes.at(1)),
      GPUADMIT_NVML(nvmlDeviceGetFieldValues, device, 1, &recovery),
      GPUADMIT_NVML(nvmlDeviceGetTotalEnergyConsumption, device, &energy),
      GPUADMIT_NVML(nvmlDeviceGetPersistenceMode, device, &persistence),
      GPUADMIT_NVML(nvmlDeviceGetProcessUtilization, device, work.data(), &counts.at(3), 0),
      GPUADMIT_NVML(nvmlDeviceGetUtilizationRates, device, &rates)};
  for (const nvmlReturn_t result : results) {
    require(result == NVML_SUCCESS || result == NVML_ERROR_NOT_FOUND, "an NVML call failed");
  }
}

}  // namespace

void sample_for_ever() {
  const Result<os::Library> library = os::Library::open("libnvidia-ml.so.1");
  require(library.ok(), "there is no driver");
  const os::Library& nvml = *library;
  unsigned count = 0;
  require(GPUADMIT_NVML(nvmlInit_v2) == NVML_SUCCESS &&
              GPUADMIT_NVML(nvmlDeviceGetCount_v2, &count) == NVML_SUCCESS,
          "the driver does not answer");
  const auto began = std::chrono::steady_clock::now();
  std::vector<std::jthread> threads;
  for (unsigned index = 0; index < count; ++index) {
    nvmlDevice_t device = nullptr;
    require(GPUADMIT_NVML(nvmlDeviceGetHandleByIndex_v2, index, &device) == NVML_SUCCESS,
            "a GPU cannot be opened");
    threads.emplace_back([&nvml, device, next = began]() mutable {
      while (true) {
        sample(nvml, device);
        std::this_thread::sleep_until(next += std::chrono::seconds(1));
      }
    });
  }
}

}  // namespace gpuadmit::bench
