#include "daemon/coordinator/health_monitor.h"

#include "proto/fields.h"

namespace gpuadmit::daemon {

core::Incarnation HealthMonitor::incarnation(const Gpu& gpu) const {
  const core::DeviceFacts& facts = gpu.draft.value().facts;
  return {registry_.daemon_state().boot_id, facts.driver_version.value_or(""), facts.mig_mode};
}

void HealthMonitor::observe(Gpu& gpu, const probe::Reading& reading) {
  gpu.failure = reading.failure().message();
  const bool held_open = std::exchange(gpu.held_open, gpu.failure.empty());
  if (reading.failure().fault()) {
    gpu.health.observe_driver_error(gpu.failure);
  }
  if (gpu.failure.empty()) {
    const core::Reading signs{incarnation(gpu), GPUADMIT_GET(reading, recovery_action),
                              GPUADMIT_GET(reading, energy_millijoules), reading.persistence_mode(),
                              held_open};
    gpu.reset_sign = gpu.health.observe(signs).value_or(gpu.reset_sign);
  }
  if (condition(gpu).health != Health::kHealthy) {
    apply_condition(gpu);
  }
}

bool HealthMonitor::observe_xid(Gpu& gpu, std::uint32_t number) {
  const auto settings = settings_.read();
  const bool fatal = settings->xids.fatal.contains(number);
  const bool of_application = settings->xids.application.contains(number);
  // A failing application can raise thousands a second, so each number is logged once a second.
  Instant& logged = gpu.xids_logged[number];
  if (now() - logged >= std::chrono::seconds(1) || (fatal && !gpu.health.fault)) {
    logged = now();
    events_.note(v1::Event::XID, of_application ? LogLevel::kInfo : LogLevel::kWarning, gpu.id,
                 cat(gpu.title(), ": Xid ", number, fatal ? ", which is fatal" : "",
                     of_application ? ", which concerns one application" : ""));
  }
  if (fatal) {
    gpu.reset_sign =
        gpu.health.observe_fatal_xid(number, incarnation(gpu)).value_or(gpu.reset_sign);
    refresh(gpu);
  }
  return !of_application;
}

core::Condition HealthMonitor::condition(const Gpu& gpu) const {
  if (gpu.record_unstored) {
    return gpu.health.condition("its new record cannot be stored");
  }
  if (gpu.sampled_at) {
    return gpu.health.condition("");
  }
  const std::string& failure = gpu.failure.empty() ? driver_problem : gpu.failure;
  const std::string problem = gpu.problem.empty() ? "waiting for its first sample" : gpu.problem;
  return gpu.health.condition(failure.empty() || failure == problem ? problem
                                                                    : cat(problem, ": ", failure));
}

void HealthMonitor::apply_condition(const Gpu& gpu) {
  const core::Device* device = ledger_.device(gpu.id);
  core::Condition next = condition(gpu);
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

void HealthMonitor::refresh(Gpu& gpu) {
  if (!gpu.retired) {
    registry_.freeze_if_due(gpu);
    apply_condition(gpu);
  }
  registry_.save(gpu);
}

}  // namespace gpuadmit::daemon
