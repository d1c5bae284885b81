// NVML's GPUs and their health. Any call may block for ever, so it runs only in the probe.
#pragma once

#include <memory>
#include <optional>

#include "daemon/probe/nvml_memory.h"

namespace gpuadmit::probe {

class NvmlDriver {
 public:
  // Returns null on failure, and puts the problem in `hello`.
  static std::unique_ptr<NvmlDriver> start(Hello& hello);

  [[nodiscard]] std::optional<unsigned> count() const;
  // Returns null on failure, and puts the cause in `opened`.
  nvmlDevice_t open(unsigned index, Opened& opened) const;
  // Of each process it gives the pid, and nothing from /proc.
  void read(nvmlDevice_t device, const Opened& opened, bool unified, LastUses& last_uses,
            Reading& reading) const;

  [[nodiscard]] bool has_events() const { return events_ != nullptr; }
  [[nodiscard]] const os::Library& library() const { return nvml; }
  nvmlReturn_t wait_for_event(nvmlEventData_t& event, unsigned timeout_ms) const;

  explicit NvmlDriver(os::Library library) : nvml(library) {}

 private:
  void describe_identity(nvmlDevice_t device, Opened& opened) const;
  nvmlReturn_t mig_mode(nvmlDevice_t device, bool& is_on) const;
  void read_health(nvmlDevice_t device, Reading& reading) const;
  [[nodiscard]] bool register_events(nvmlDevice_t device) const;

  const os::Library nvml;
  nvmlEventSet_t events_ = nullptr;
};

}  // namespace gpuadmit::probe
