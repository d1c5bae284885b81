// The stand-in libnvidia-ml.so.1: who has run work lately.
#include <algorithm>
#include <utility>

#include "daemon/sim/nvml_session.h"

namespace gpuadmit::sim {
namespace {

std::vector<Listed> at_work(Machine& machine, nvmlDevice_t device, std::int64_t since_ms) {
  const auto rests = [&](const Context& context) { return context.works_until_ms < since_ms; };
  const State& state = machine.state();
  // To list the contexts costs a system call for each.
  if (std::all_of(state.contexts.begin(), state.contexts.begin() + state.contexts_end, rests)) {
    return {};
  }
  std::vector<Listed> found = machine.contexts_on(device->gpu);
  std::erase_if(found, [&](const Listed& one) { return rests(one.context); });
  return found;
}

}  // namespace

extern "C" {

nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t device,
                                             nvmlProcessUtilizationSample_t* utilization,
                                             unsigned* processSamplesCount,
                                             unsigned long long lastSeenTimeStamp) {
  const char* function = __func__;
  return with_gpu(function, device, [&](Machine& machine, const Gpu& gpu) {
    if (gpu.mig || machine.state().wsl) {
      return NVML_ERROR_NOT_SUPPORTED;
    }
    const unsigned room = std::exchange(*processSamplesCount, 0);
    const std::int64_t now = Machine::now_ms();
    for (const auto& [pid, context] : at_work(machine, device, now - kWorkRememberedMs)) {
      const std::int64_t worked = std::min(context.works_until_ms, now);
      const auto stamp = static_cast<unsigned long long>(worked) * 1000;
      if (answer_of(gpu, function) != Answer::kNothing &&
          (stamp > lastSeenTimeStamp || worked == now) && (*processSamplesCount)++ < room) {
        utilization[*processSamplesCount - 1] = {.pid = pid, .timeStamp = stamp, .smUtil = 100};
      }
    }
    return *processSamplesCount == 0     ? NVML_ERROR_NOT_FOUND
           : *processSamplesCount > room ? NVML_ERROR_INSUFFICIENT_SIZE
                                         : NVML_SUCCESS;
  });
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t* utilization) {
  return with_gpu(__func__, device, [&](Machine& machine, const Gpu& gpu) {
    *utilization = {.gpu = at_work(machine, device, Machine::now_ms()).empty() ? 0U : 100U};
    return gpu.mig ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
  });
}

}  // extern "C"

}  // namespace gpuadmit::sim
