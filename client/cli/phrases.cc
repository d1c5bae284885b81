#include "client/cli/phrases.h"

#include "core/base/text.h"
#include "core/base/units.h"

namespace gpuadmit::cli {

std::string ordinals_of(const v1::Grant& grant) {
  std::vector<std::string> ordinals;
  for (const v1::GrantDevice& device : grant.devices()) {
    ordinals.push_back(cat(device.device_ordinal()));
  }
  return join(ordinals, ",");
}

std::string state_of(const v1::DeviceStatus& device) {
  return cat("GPU ", device.device_ordinal(), " is ",
             v1::DeviceStatus::Health_Name(device.health()), ", generation ",
             device.device_health_generation(), device.cause().empty() ? "" : ": ",
             printable(device.cause()));
}

std::string size_of(const v1::Waiter& waiter) {
  return cat(waiter.gpu_count() > 1 ? cat(waiter.gpu_count(), " x ") : "",
             format_size(waiter.bytes()),
             waiter.max_bytes() > waiter.bytes() ? ".." + format_size(waiter.max_bytes()) : "");
}

std::string whole_seconds(std::uint64_t ms) { return format_duration(Duration(ms / 1000 * 1000)); }

}  // namespace gpuadmit::cli
