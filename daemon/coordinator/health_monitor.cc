#include "daemon/coordinator/health_monitor.h"

#include "proto/fields.h"

namespace gpuadmit::daemon {

core::Incarnation HealthMonitor::incarnation(const Gpu& gpu) const {
  if (gpu.parent != nullptr) {
    return {.parent_generation = gpu.parent->health.generation};
  }
  const core::DeviceFacts& facts = gpu.facts();
  return {registry_.daemon_state().boot_id, facts.driver_version.value_or(""), facts.mig_mode};
}

void HealthMonitor::observe(Gpu& gpu, const probe::Reading& reading) {
  gpu.failure = reading.failure().message();
  const bool held_open = std::exchange(gpu.held_open, gpu.failure.empty());
  if (reading.failure().fault()) {
    gpu.health.observe_driver_error(gpu.failure);
  }
  if (gpu.failure.empty()) {
    const Instant present = now();
    core::Reading signs{incarnation(gpu), GPUADMIT_GET(reading, recovery_action),
                        GPUADMIT_GET(reading, energy_millijoules), reading.persistence_mode(),
                        held_open};
    if (const auto before = std::exchange(gpu.observed_at, present)) {
      signs.since_last = std::chrono::ceil<Duration>(present - *before);
    }
    gpu.reset_sign = gpu.health.observe(signs).value_or(gpu.reset_sign);
  }
  for (Gpu* one : registry_.with_instances(gpu)) {
    if (gpu.parent == nullptr && gpu.failure.empty()) {
      if (const auto xid = std::exchange(one->doubtful_xid, {});
          xid && !reading.has_recovery_action()) {
        fault_by_xid(*one, *xid);
      }
    }
    // A sample that is only now being taken in is no news.
    if (const Health health = condition(*one).health;
        health != Health::kHealthy && (one == &gpu || health != Health::kUnknown)) {
      apply_condition(*one);
    }
  }
}

void HealthMonitor::fault_by_xid(Gpu& gpu, std::uint32_t number) {
  gpu.reset_sign = gpu.health.observe_fatal_xid(number, incarnation(gpu)).value_or(gpu.reset_sign);
}

// A failing application can raise thousands a second, so each number is logged once a second.
void HealthMonitor::log_xid(Gpu& gpu, std::uint32_t number, LogLevel level,
                            const std::string& remark) {
  if (Instant& logged = gpu.xids_logged[number]; now() - logged >= std::chrono::seconds(1)) {
    logged = now();
    events_.note(v1::Event::XID, level, gpu.id, cat(gpu.title(), ": Xid ", number, remark));
  }
}

void HealthMonitor::note_stray_xid(Gpu& gpu, std::uint32_t number, std::uint32_t gpu_instance_id) {
  log_xid(gpu, number, LogLevel::kWarning,
          cat(", in GPU instance ", gpu_instance_id, ", which is no device yet"));
  gpu.stray_xids[gpu_instance_id].insert(number);
}

void HealthMonitor::pass_on_stray_xids(Gpu& gpu, bool was_all) {
  for (Gpu* one : registry_.with_instances(gpu)) {
    if (const auto& instance = one->facts().mig_instance; instance && one != &gpu) {
      const auto kept = gpu.stray_xids.extract(instance->gpu_instance_id);
      for (const std::uint32_t number : kept ? kept.mapped() : std::set<std::uint32_t>()) {
        observe_xid(*one, number);
      }
    }
  }
  if (was_all) {
    gpu.stray_xids.clear();
  }
}

bool HealthMonitor::observe_xid(Gpu& gpu, std::uint32_t number) {
  const auto settings = settings_.read();
  const core::XidClasses& xids = settings->xids;
  if (xids.application.contains(number)) {
    log_xid(gpu, number, LogLevel::kInfo, ", which concerns one application");
    return false;
  }
  if (!xids.fatal.contains(number)) {
    log_xid(gpu, number, LogLevel::kWarning, "");
    gpu.doubtful_xid = xids.fatal_without_action.contains(number) ? number : gpu.doubtful_xid;
    return true;
  }
  if (!gpu.health.fault) {
    gpu.xids_logged.erase(number);
  }
  log_xid(gpu, number, LogLevel::kWarning, ", which is fatal");
  fault_by_xid(gpu, number);
  refresh(gpu);
  return true;
}

core::Condition HealthMonitor::condition(const Gpu& gpu) const {
  std::string blind;
  if (gpu.record_unstored) {
    blind = "its new record cannot be stored";
  } else if (!gpu.sampled_at) {
    const std::string& failure = gpu.failure.empty() ? driver_problem : gpu.failure;
    blind = gpu.problem.empty() ? "waiting for its first sample" : gpu.problem;
    blind += failure.empty() || failure == blind ? "" : ": " + failure;
  }
  core::Condition own = gpu.health.condition(blind);
  // The states are numbered from the best to the worst.
  if (const auto shared = gpu.parent == nullptr ? own : gpu.parent->health.condition("");
      shared.health > own.health) {
    return {shared.health, cat("all of ", gpu.parent->title(), ": ", shared.cause)};
  }
  return own;
}

void HealthMonitor::apply_condition(const Gpu& gpu) {
  const core::Device* device = ledger_.device(gpu.id);
  core::Condition next = condition(gpu);
  next.is_stale = !gpu.sampled_at;
  if (device == nullptr || device->condition == next) {
    return;
  }
  const bool faulted = next.health == Health::kFaulted;
  if (next.health != device->condition.health && (registry_.serving || faulted)) {
    const auto level = next.health == Health::kUnknown ? LogLevel::kWarning : LogLevel::kInfo;
    events_.note(
        v1::Event::HEALTH, faulted ? LogLevel::kError : level, gpu.id,
        cat(gpu.title(), " is ",
            v1::DeviceStatus::Health_Name(static_cast<v1::DeviceStatus::Health>(next.health)),
            next.cause.empty() ? "" : ": ", next.cause));
  }
  ledger_.set_condition(gpu.id, std::move(next));
}

void HealthMonitor::follow_parent(Gpu& instance) {
  if (const auto sign = instance.health.follow_parent(instance.parent->health.generation)) {
    instance.reset_sign = *sign;
    // One that the driver has not listed in this run needs its new generation too.
    if (!instance.draft && instance.record) {
      instance.draft = *instance.record;
    }
  }
}

void HealthMonitor::refresh(Gpu& gpu) {
  for (Gpu* one : registry_.with_instances(gpu)) {
    if (!one->retired) {
      if (one->parent != nullptr) {
        follow_parent(*one);
      }
      registry_.freeze_if_due(*one);
      apply_condition(*one);
    }
    registry_.save(*one);
  }
}

}  // namespace gpuadmit::daemon
