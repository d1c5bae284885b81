#include "daemon/probe/nvml_activity.h"

#include <algorithm>
#include <chrono>
#include <utility>
#include <vector>

#include "os/procfs.h"

namespace gpuadmit::probe {
namespace {

constexpr unsigned kMostSamples = 65536;

using Samples = std::vector<nvmlProcessUtilizationSample_t>;

// The driver leaves out a process that does nothing, and answers NOT_FOUND where all do.
bool read_samples(const os::Library& nvml, nvmlDevice_t device, unsigned long long since,
                  Samples& samples) {
  nvmlReturn_t result = NVML_ERROR_INSUFFICIENT_SIZE;
  for (unsigned room = 256; room <= kMostSamples && result == NVML_ERROR_INSUFFICIENT_SIZE;
       room *= 4) {
    unsigned count = room;
    samples.assign(room, {});
    result = GPUADMIT_NVML(nvmlDeviceGetProcessUtilization, device, samples.data(), &count, since);
    samples.resize(result == NVML_SUCCESS ? std::min(count, room) : 0);
  }
  // Some drivers fill the rest of the room with empty samples.
  std::erase_if(samples, [](const auto& sample) { return sample.pid == 0; });
  return result == NVML_SUCCESS || result == NVML_ERROR_NOT_FOUND;
}

bool is_busy(const os::Library& nvml, nvmlDevice_t device) {
  nvmlUtilization_t rates{};
  return GPUADMIT_NVML(nvmlDeviceGetUtilizationRates, device, &rates) == NVML_SUCCESS &&
         rates.gpu > 0;
}

}  // namespace

// A holder may be stopped for being idle, so any doubt means that the driver cannot tell.
void ActivityReader::read(const os::Library& nvml, nvmlDevice_t device,
                          const ProcessCache& processes, Reading& reading) {
  if (is_supported_ && reading.processes().empty() && !is_busy(nvml, device)) {
    reading.set_tells_activity(true);
    return;
  }
  is_supported_ = read_samples(nvml, device, last_seen_, samples_);
  // A sample counts even at 0%, since a few short kernels round down to that.
  for (const nvmlProcessUtilizationSample_t& sample : samples_) {
    reading.add_active_pids(sample.pid);
    last_seen_ = std::max(last_seen_, sample.timeStamp);
  }
  // The driver's time is the host's. After that is set back, a later one would hide all work.
  const auto present = std::chrono::floor<std::chrono::microseconds>(
      std::chrono::system_clock::now().time_since_epoch());
  const bool was_set_back = std::cmp_greater(last_seen_, present.count());
  last_seen_ = was_set_back ? 0 : last_seen_;
  // The GPU's own figure lags, so it proves something only the second time.
  const bool is_unexplained = is_supported_ && samples_.empty() && is_busy(nvml, device);
  const bool hides_work = std::exchange(was_unexplained_, is_unexplained) && is_unexplained;
  // Under MPS all work is the server's. A process that /proc or the driver's list lacks may be any
  // holder's, unless it has just exited.
  const auto is_nameless = [&](std::uint32_t pid) {
    if (const std::optional<bool> is_in_proc = processes.is_in_proc(pid)) {
      return !*is_in_proc;
    }
    const Result<os::ProcessStat> stat = os::read_stat(pid);
    return stat && !stat->has_exited;
  };
  reading.set_tells_activity(is_supported_ && !hides_work && !was_set_back &&
                             !reading.mps_serves() &&
                             std::ranges::none_of(reading.active_pids(), is_nameless));
}

}  // namespace gpuadmit::probe
