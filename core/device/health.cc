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

// More than any GPU draws, and more than a reading can be late.
constexpr std::uint64_t kMostWatts = 5000;
constexpr Duration kLateness = std::chrono::seconds(10);

bool asks_for_reboot(std::uint32_t action) { return action == kReboot || action == kRebootSystem; }

// Every GPU of a host can ask for a reboot because of one, while its own jobs run well.
bool asks_for_drain(std::uint32_t action) {
  return action == kDrainPeers || action == kDrainAndReset || asks_for_reboot(action);
}

bool is_fault(std::uint32_t action) {
  return action != kNoAction && action != kRecoverImex && !asks_for_drain(action);
}

std::string demand(std::uint32_t action) {
  const char* what = "a recovery that this version does not know";
  if (action == kReset || action == kResetBus) {
    what = "a reset";
  } else if (asks_for_reboot(action)) {
    what = "a reboot";
  } else if (asks_for_drain(action)) {
    what = action == kDrainPeers ? "a drain of peer-to-peer work" : "a drain and then a reset";
  }
  return cat("the driver asks for ", what, " (recovery action ", action, ")");
}

// The signs that need no reading of the device's own state.
std::optional<std::string> outer_reset_sign(const DeviceHealth& health, const Incarnation& now) {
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
  if (was.parent_generation != 0 && now.parent_generation != 0 &&
      was.parent_generation != now.parent_generation) {
    return "the GPU that it is an instance of was reset";
  }
  return std::nullopt;
}

// The counter is not monotonic, so only a fall to what it could have counted anew is a sign.
std::optional<std::string> energy_sign(const DeviceHealth& health, const Reading& reading) {
  // It also restarts when the last client leaves a GPU without persistence mode.
  const bool stayed_loaded =
      reading.held_open || (health.persistence_mode && reading.persistence_mode);
  const std::optional<std::uint64_t>& now = reading.energy_millijoules;
  if (!stayed_loaded || !now || *now >= health.energy_millijoules.value_or(0) / 2) {
    return std::nullopt;
  }
  const Duration least_time{*now / kMostWatts};
  if (reading.since_last && least_time > *reading.since_last + kLateness) {
    return std::nullopt;
  }
  return "its energy counter restarted";
}

std::optional<std::string> own_reset_sign(const DeviceHealth& health, const Reading& reading) {
  const std::uint32_t action = reading.recovery_action.value_or(kNoAction);
  if (is_fault(action) || asks_for_reboot(action)) {
    return energy_sign(health, reading);
  }
  if (health.fault && (health.fault->source == FaultSource::kDriverError ||
                       (health.fault->source == FaultSource::kRecoveryAction &&
                        reading.recovery_action && action != kDrainAndReset))) {
    return cat("its fault has cleared (", health.fault->cause, ")");
  }
  if (health.drain_action == kDrainAndReset && reading.recovery_action &&
      action != kDrainAndReset) {
    return "the driver no longer asks for a reset";
  }
  return energy_sign(health, reading);
}

void note_incarnation(DeviceHealth& health, const Incarnation& now, bool was_reset) {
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
  known.parent_generation =
      now.parent_generation == 0 ? known.parent_generation : now.parent_generation;
}

}  // namespace

std::optional<std::string> DeviceHealth::observe(const Reading& reading) {
  std::optional<std::string> sign = outer_reset_sign(*this, reading.incarnation);
  sign = sign ? sign : own_reset_sign(*this, reading);
  note_incarnation(*this, reading.incarnation, sign.has_value());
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

std::optional<std::string> DeviceHealth::follow_parent(std::uint64_t parent_generation) {
  return incarnation.parent_generation == parent_generation
             ? std::nullopt
             : observe({{.parent_generation = parent_generation}});
}

std::optional<std::string> DeviceHealth::observe_fatal_xid(std::uint32_t xid,
                                                           const Incarnation& now) {
  // A reset that came before this Xid must be counted now, or it would clear the new fault.
  std::optional<std::string> sign = outer_reset_sign(*this, now);
  note_incarnation(*this, now, sign.has_value());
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

Condition DeviceHealth::condition(const std::string& why_unsampled) const {
  if (fault) {
    return {Health::kFaulted, fault->cause};
  }
  if (!why_unsampled.empty()) {
    return {Health::kUnknown, why_unsampled};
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
