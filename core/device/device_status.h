// What a device has given to whom.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "../base/units.h"

namespace gpuadmit {

// The numbers of these enums are those of the API.
enum class Health { kHealthy = 1, kDraining, kUnknown, kFaulted };
enum class UseKind { kGranted = 1, kOverrun, kOrphan, kForeign };
// Bytes on one device, and who has them.
struct Use {
  UseKind kind = UseKind::kForeign;
  Bytes bytes = 0;
  std::uint32_t pid = 0;  // 0 for a grant that has only a lease
  std::string user;
  std::string name;  // the grant's label, or else the process's name
  std::string grant_id;
};

// Both rules' figures for one device. proto/gpuadmit/v1/types.proto describes each field.
struct DeviceStatus {
  std::string uuid;
  std::uint32_t device_ordinal = 0;
  std::optional<std::string> model_name;
  Health health = Health::kUnknown;
  std::string cause;
  std::uint64_t device_health_generation = 0;

  Bytes capacity_bytes = 0;
  Bytes driver_bytes = 0;
  Bytes grantable_bytes = 0;
  Bytes granted_bytes = 0;
  Bytes used_bytes = 0;
  Bytes context_bytes = 0;
  Bytes own_context_bytes = 0;
  Bytes overrun_bytes = 0;
  Bytes orphan_bytes = 0;
  Bytes foreign_bytes = 0;
  Bytes held_back_bytes = 0;
  Bytes free_bytes = 0;
  Bytes unallocated_bytes = 0;
  Bytes kept_free_bytes = 0;
  Bytes available_bytes = 0;
  bool limited_by_free = false;

  std::uint32_t free_attempts = 0;
  std::uint32_t free_streams = 0;
  std::vector<Use> uses;  // largest first
  Bytes blocked_bytes = 0;
};

// "llama-70b (alice, pid 4121)"
std::string describe(const Use& use);
// Each device's arithmetic as indented lines, each ending in a newline.
std::string describe(const std::vector<DeviceStatus>& devices);

}  // namespace gpuadmit
