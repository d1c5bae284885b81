// One device's faults, drains and generation: what the driver's signs and the admin's word mean.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "core/base/process.h"
#include "core/device/device_status.h"

namespace gpuadmit::core {

// The defaults follow the immediate actions of NVIDIA's Xid catalog. Any other Xid is logged, and
// the recovery action read.
struct XidClasses {
  std::set<std::uint32_t> fatal = {46,  48,  62,  64,  74,  79,  95,  110, 119,
                                   120, 136, 140, 143, 151, 155, 156, 158};
  // Fatal only where the driver has no recovery action, by which it would ask for a reset.
  std::set<std::uint32_t> fatal_without_action = {109};
  std::set<std::uint32_t> application = {
      8,   11,  13,  25,  31,  32,  39,  40,  41,  43,  45,  60,  68,  69,  70,  71, 72,
      75,  76,  77,  80,  82,  83,  84,  85,  86,  88,  89,  94,  96,  97,  98,  99, 100,
      101, 102, 103, 104, 105, 126, 127, 128, 129, 130, 131, 132, 133, 134, 135, 139};
};

struct Condition {
  Health health = Health::kUnknown;
  std::string cause;      // empty when healthy
  bool is_stale = false;  // its last sample is too old to tell who uses it
  friend bool operator==(const Condition&, const Condition&) = default;
};

// Things that cannot change without the device being reset. Empty where unknown.
struct Incarnation {
  std::string boot_id;
  std::string driver_version;
  std::optional<bool> mig_mode;
  std::uint64_t parent_generation = 0;  // all that a MIG instance goes by
  friend bool operator==(const Incarnation&, const Incarnation&) = default;
};

// What a device that answered says of its own state.
struct Reading {
  Incarnation incarnation;
  std::optional<std::uint32_t> recovery_action;
  std::optional<std::uint64_t> energy_millijoules;
  bool persistence_mode = false;
  bool held_open = false;              // a probe has had the device open since the last reading
  std::optional<Duration> since_last;  // unknown after a restart of the daemon
};

// The numbers are those of the store.
enum class FaultSource { kXid = 1, kDriverError, kRecoveryAction };

struct Fault {
  FaultSource source = FaultSource::kXid;
  std::string cause;
  friend bool operator==(const Fault&, const Fault&) = default;
};

// All of it is persistent.
struct DeviceHealth {
  std::uint64_t generation = 1;
  std::optional<Fault> fault;
  bool drained = false;
  std::optional<ProcessId> resetter;  // drains the device for as long as it lives
  std::uint32_t drain_action = 0;     // the recovery action, while it asks for a drain
  std::string declared_reset;         // the admin's word, counted at the next reading
  Incarnation incarnation;
  std::optional<std::uint64_t> energy_millijoules;
  bool persistence_mode = false;

  // Each returns the sign of a reset if it raised the generation, which it does at most once.
  std::optional<std::string> observe(const Reading& reading);
  // For a MIG instance, whose parent can be reset while it gives no reading.
  std::optional<std::string> follow_parent(std::uint64_t parent_generation);
  std::optional<std::string> observe_fatal_xid(std::uint32_t xid, const Incarnation& now);
  // GPU_IS_LOST or RESET_REQUIRED.
  void observe_driver_error(std::string cause);

  // `why_unsampled` says why there is no recent sample, or is empty.
  [[nodiscard]] Condition condition(const std::string& why_unsampled) const;

  friend bool operator==(const DeviceHealth&, const DeviceHealth&) = default;
};

}  // namespace gpuadmit::core
