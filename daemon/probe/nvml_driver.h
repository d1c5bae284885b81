// Everything that is asked of NVML. Any call may block for ever, so it runs only in the probe.
#pragma once

#include <map>
#include <memory>
#include <optional>

#include "core/base/units.h"
#include "daemon/probe/nvml_api.h"
#include "daemon/probe/probe.pb.h"
#include "os/library.h"

namespace gpuadmit::probe {

class NvmlDriver {
 public:
  // Returns null on failure, and puts the problem in `hello`.
  static std::unique_ptr<NvmlDriver> start(Hello& hello);

  [[nodiscard]] std::optional<unsigned> count() const;
  // Returns null on failure, and puts the cause in `opened`.
  nvmlDevice_t open(unsigned index, Opened& opened) const;
  // Fills all but the processes, whose listed use it returns by pid.
  std::map<unsigned, Bytes> read(nvmlDevice_t device, bool unified, Reading& reading) const;

  [[nodiscard]] bool has_events() const { return events_ != nullptr; }
  nvmlReturn_t wait_for_event(nvmlEventData_t& event, unsigned timeout_ms) const;

  explicit NvmlDriver(os::Library library) : library_(library) {}

 private:
  struct HostMemory {
    unsigned long long total = 0;
    unsigned long long available = 0;
  };

  [[nodiscard]] std::optional<HostMemory> host_memory() const;
  nvmlReturn_t memory(nvmlDevice_t device, nvmlMemory_v2_t& out) const;
  nvmlReturn_t processes(nvmlDevice_t device, std::map<unsigned, Bytes>& out) const;
  [[nodiscard]] bool register_events(nvmlDevice_t device) const;

  os::Library library_;
  nvmlEventSet_t events_ = nullptr;
};

}  // namespace gpuadmit::probe
