// Which of the host's GPUs this process and its children can reach, and how CUDA is to be told.
#pragma once

#include <string>
#include <vector>

#include "core/base/result.h"
#include "gpuadmit/v1/devices.pb.h"

namespace gpuadmit::detail {

class Reachable {
 public:
  Reachable(v1::ListRecordsResponse records, bool simulated);
  Reachable(const Reachable&) = delete;
  Reachable& operator=(const Reachable&) = delete;

  // The devices that a request may name: those asked for, within CUDA_VISIBLE_DEVICES and within
  // what a container can reach. Empty: any.
  [[nodiscard]] Result<std::vector<std::string>> allowed(
      const std::vector<std::string>& asked) const;
  // The value of CUDA_VISIBLE_DEVICES. Ordinals, in PCI order, are used only where they are sure.
  [[nodiscard]] std::string visible_devices(const v1::Grant& grant, bool prefer_ordinals) const;
  // Whether one of these names the device, or there are none.
  static bool is_among(const v1::GpuBackendDeviceStartupRecord& record,
                       const std::vector<std::string>& devices);
  [[nodiscard]] const auto& records() const { return list_.records(); }

 private:
  using Record = v1::GpuBackendDeviceStartupRecord;
  [[nodiscard]] std::vector<const Record*> visible(std::string_view variable) const;

  v1::ListRecordsResponse list_;
  std::vector<const Record*> records_;  // by ordinal
};

}  // namespace gpuadmit::detail
