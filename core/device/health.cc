#include "core/device/health.h"

#include "core/base/text.h"

namespace gpuadmit::core {
namespace {

// The values of nvmlDeviceGpuRecoveryAction_t.
enum Action : std::uint32_t {
  kNoAction = 0,
  kReset = 1,
  kReboot = 2,
  kDrainPeers = 3,
  kDrainAndReset = 4,
  kRecoverImex = 5,
  kResetBus = 6,
  kRebootSystem = 7,
};

bool asks_for_drain(std::uint32_t action) {
  return action == kDrainPeers || action == kDrainAndReset;
}

bool is_fault(std::uint32_t action) {
  return action != kNoAction && action != kRecoverImex && !asks_for_drain(action);
}

std::string demand(std::uint32_t action) {
  const char* what = "a recovery that this version does not know";
  if (action == kReset || action == kResetBus) {
    what = "a reset";
  } else if (action == kReboot || action == kRebootSystem) {
    what = "a reboot";
  } else if (asks_for_drain(action)) {
    what = action == kDrainPeers ? "a drain of peer-to-peer work" : "a drain and then a reset";
  }
  return cat("the driver asks for ", what, " (recovery action ", action, ")");
}

// The signs that need no reading of the device's own state.
std::optional<std::string> outward_sign(const DeviceHealth& health, const Incarnation& now) {
  const auto changed = [](const std::string& a, const std::string& b) {
    return !a.empty() && !b.empty() && a != b;
  };
  const Incarnation& was = health.incarnation;
  if (!health.declared_reset.empty()) {
    return health.declared_reset;
  }
  if (changed(was.boot_id, now.boot_id)) {
    return "the host was rebooted";
  }
  if (changed(was.driver_version, now.driver_version)) {
    return cat("the driver changed from ", was.driver_version, " to ", now.driver_version);
  }
  if (was.mig_mode && now.mig_mode && was.mig_mode != now.mig_mode) {
    return "its MIG mode changed";
  }
  return std::nullopt;
}

std::optional<std::string> inward_sign(const DeviceHealth& health, const Reading& reading) {
  const std::uint32_t action = reading.recovery_action.value_or(kNoAction);
  if (health.fault && !is_fault(action) &&
      (health.fault->source == FaultSource::kDriverError ||
       (health.fault->source == FaultSource::kRecoveryAction && reading.recovery_action &&
        action != kDrainAndReset))) {
    return cat("its fault has cleared (", health.fault->cause, ")");
  }
  if (health.drain_action == kDrainAndReset && reading.recovery_action &&
      action != kDrainAndReset && !is_fault(action)) {
    return "the driver no longer asks for a reset";
  }
  // The counter also restarts when the last client leaves a GPU without persistence mode.
  const bool stayed_loaded =
      reading.held_open || (health.persistence_mode && reading.persistence_mode);
  if (stayed_loaded && health.energy_millijoules && reading.energy_millijoules &&
      *reading.energy_millijoules < *health.energy_millijoules) {
    return "its energy counter went backwards";
  }
  return std::nullopt;
}

void move_on(DeviceHealth& health, const Incarnation& now, bool was_reset) {
  if (was_reset) {
    ++health.generation;
    health.fault.reset();
    health.drain_action = kNoAction;
    health.declared_reset.clear();
    health.energy_millijoules.reset();
  }
  Incarnation& known = health.incarnation;
  known.boot_id = now.boot_id.empty() ? known.boot_id : now.boot_id;
  known.driver_version = now.driver_version.empty() ? known.driver_version : now.driver_version;
  known.mig_mode = now.mig_mode ? now.mig_mode : known.mig_mode;
}

}  // namespace

std::optional<std::string> DeviceHealth::observe(const Reading& reading) {
  std::optional<std::string> sign = outward_sign(*this, reading.incarnation);
  sign = sign ? sign : inward_sign(*this, reading);
  move_on(*this, reading.incarnation, sign.has_value());
  energy_millijoules = reading.energy_millijoules;
  persistence_mode = reading.persistence_mode;
  if (const auto action = reading.recovery_action) {
    drain_action = asks_for_drain(*action) ? *action : kNoAction;
    if (is_fault(*action)) {
      const bool after_xid = fault && fault->source == FaultSource::kXid;
      if (!fault || fault->source != FaultSource::kRecoveryAction) {
        fault = Fault{FaultSource::kRecoveryAction,
                      cat(after_xid ? fault->cause + "; " : "", demand(*action))};
      }
    }
  }
  return sign;
}

std::optional<std::string> DeviceHealth::observe_fatal_xid(std::uint32_t xid,
                                                           const Incarnation& now) {
  // A reset that came before this Xid must be counted now, or it would clear the new fault.
  std::optional<std::string> sign = outward_sign(*this, now);
  move_on(*this, now, sign.has_value());
  if (!fault) {
    fault = Fault{FaultSource::kXid, cat("Xid ", xid)};
  }
  return sign;
}

void DeviceHealth::observe_driver_error(std::string cause) {
  if (fault && fault->source == FaultSource::kXid) {
    cause = cat(fault->cause, "; ", cause);
  }
  if (!fault || fault->source != FaultSource::kDriverError) {
    fault = Fault{FaultSource::kDriverError, std::move(cause)};
  }
}

Condition DeviceHealth::condition(const std::string& blind) const {
  if (fault) {
    return {Health::kFaulted, fault->cause};
  }
  if (!blind.empty()) {
    return {Health::kUnknown, blind};
  }
  if (!declared_reset.empty()) {
    return {Health::kUnknown, "waiting for its first sample after a reset"};
  }
  if (drained) {
    return {Health::kDraining, "drained by an admin"};
  }
  if (resetter) {
    return {Health::kDraining, cat("drained for a reset by pid ", resetter->pid)};
  }
  if (drain_action != kNoAction) {
    return {Health::kDraining, demand(drain_action)};
  }
  return {Health::kHealthy, ""};
}

}  // namespace gpuadmit::core
