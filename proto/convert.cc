#include "proto/convert.h"

#include "proto/fields.h"

// The fields that have the same name and type on both sides, listed once for both directions.
// clang-format off
#define GPUADMIT_USE_FIELDS(X) X(bytes) X(user) X(name) X(grant_id)
#define GPUADMIT_STATUS_FIELDS(X, OPTIONAL) \
  X(uuid) X(device_ordinal) X(cause) X(device_health_generation) X(capacity_bytes) \
  X(driver_bytes) X(grantable_bytes) X(granted_bytes) X(used_bytes) X(context_bytes) \
  X(own_context_bytes) X(overrun_bytes) X(orphan_bytes) X(foreign_bytes) X(held_back_bytes) \
  X(free_bytes) X(unallocated_bytes) X(kept_free_bytes) X(available_bytes) X(limited_by_free) \
  X(free_attempts) X(free_streams) X(blocked_bytes) OPTIONAL(model_name)
#define GPUADMIT_TERMS_FIELDS(X) \
  X(driver_fixed_bytes) X(driver_budget_per_mille) X(unified) X(util_ceiling)
#define GPUADMIT_PROFILE_FIELDS(X) \
  X(visible_bytes) X(owned_bytes) X(budget_bytes) X(limit_bytes) X(capacity_bytes) \
  X(chunk_slack_bytes) X(driver_bytes) X(grantable_bytes) X(host_floor_bytes) X(estimated) \
  X(unused_class)
#define GPUADMIT_INSTANCE_FIELDS(X) X(parent) X(gpu_instance_id) X(access_file)
#define GPUADMIT_FACTS_FIELDS(X, OPTIONAL) \
  X(visible_bytes) X(integrated) OPTIONAL(free_bytes) OPTIONAL(sm_count) OPTIONAL(pci_address) \
  OPTIONAL(minor_number) OPTIONAL(mig_mode) OPTIONAL(driver_version) OPTIONAL(cuda_version)
#define GPUADMIT_RECORD_FIELDS(X, OPTIONAL) \
  X(device_ordinal) X(capacity_bytes) X(backend_reserve_bytes) X(max_active_attempts) \
  X(lane_count) X(stream_pool_size) X(worker_count) X(install_telemetry) \
  X(device_health_generation) X(backend_health_generation) \
  OPTIONAL(model_name) OPTIONAL(uuid) OPTIONAL(physical_total_bytes)
// clang-format on

namespace gpuadmit {
namespace {

static_assert(static_cast<int>(RefusalReason::kWouldDeadlock) == v1::Refusal::WOULD_DEADLOCK);
static_assert(static_cast<int>(EndReason::kAbandoned) == v1::Ending::ABANDONED);
static_assert(static_cast<int>(Health::kFaulted) == v1::DeviceStatus::FAULTED);
static_assert(static_cast<int>(UseKind::kForeign) == v1::Use::FOREIGN);
static_assert(static_cast<int>(core::ComputeMode::kProhibited) == v1::DeviceFacts::PROHIBITED);

void put(const core::MigInstance& in, v1::MigInstance& out) {
  GPUADMIT_INSTANCE_FIELDS(GPUADMIT_SET)
}
void get(const v1::MigInstance& in, core::MigInstance& out) {
  GPUADMIT_INSTANCE_FIELDS(GPUADMIT_READ)
}

void put(const core::DriverTerms& in, v1::DriverTerms& out) { GPUADMIT_TERMS_FIELDS(GPUADMIT_SET) }
void get(const v1::DriverTerms& in, core::DriverTerms& out) { GPUADMIT_TERMS_FIELDS(GPUADMIT_READ) }

void put(const core::DeviceResourceProfile& in, v1::DeviceResourceProfile& out) {
  out.set_class_(in.class_name);
  put(in.terms, *out.mutable_terms());
  GPUADMIT_PROFILE_FIELDS(GPUADMIT_SET)
}

void get(const v1::DeviceResourceProfile& in, core::DeviceResourceProfile& out) {
  out.class_name = in.class_();
  get(in.terms(), out.terms);
  GPUADMIT_PROFILE_FIELDS(GPUADMIT_READ)
}

void put(const core::DeviceFacts& in, v1::DeviceFacts& out) {
  if (in.compute_capability) {
    out.set_compute_capability(format_capability(*in.compute_capability));
  }
  if (in.compute_mode) {
    out.set_compute_mode(static_cast<v1::DeviceFacts::ComputeMode>(*in.compute_mode));
  }
  if (in.mig_instance) {
    put(*in.mig_instance, *out.mutable_mig_instance());
  }
  GPUADMIT_FACTS_FIELDS(GPUADMIT_SET, GPUADMIT_SET_IF)
}

void get(const v1::DeviceFacts& in, core::DeviceFacts& out) {
  if (const auto capability = parse_capability(in.compute_capability())) {
    out.compute_capability = *capability;
  }
  if (in.has_compute_mode()) {
    out.compute_mode = static_cast<core::ComputeMode>(in.compute_mode());
  }
  if (in.has_mig_instance()) {
    get(in.mig_instance(), out.mig_instance.emplace());
  }
  GPUADMIT_FACTS_FIELDS(GPUADMIT_READ, GPUADMIT_READ_IF)
}

void put(const core::MemoryLimit& in, v1::MemoryLimit& out) {
  out.set_kind(in.explicit_bytes ? v1::MemoryLimit::EXPLICIT : v1::MemoryLimit::AUTOMATIC);
  if (in.explicit_bytes) {
    out.set_bytes(*in.explicit_bytes);
  } else {
    out.set_headroom_bytes(in.headroom_bytes);
    out.set_fallback_bytes(in.fallback_bytes);
    out.set_fraction(in.fraction);
  }
}

core::MemoryLimit get(const v1::MemoryLimit& in) {
  if (in.has_bytes()) {
    return {in.bytes()};
  }
  return {std::nullopt, in.headroom_bytes(), in.fallback_bytes(), in.fraction()};
}

}  // namespace

v1::Idle to_api(const core::Idle& in) {
  v1::Idle out;
  out.set_keep_bytes(in.keep_bytes);
  out.set_can_stop(in.can_stop);
  out.set_worth(in.worth);
  return out;
}

v1::Use to_api(const Use& in) {
  v1::Use out;
  out.set_kind(static_cast<v1::Use::Kind>(in.kind));
  if (in.pid != 0) {
    out.set_pid(in.pid);
  }
  GPUADMIT_USE_FIELDS(GPUADMIT_SET)
  return out;
}

Use from_api(const v1::Use& in) {
  Use out{.kind = static_cast<UseKind>(in.kind()), .pid = in.pid()};
  GPUADMIT_USE_FIELDS(GPUADMIT_READ)
  return out;
}

v1::DeviceStatus to_api(const DeviceStatus& in) {
  v1::DeviceStatus out;
  out.set_health(static_cast<v1::DeviceStatus::Health>(in.health));
  for (const Use& use : in.uses) {
    *out.add_uses() = to_api(use);
  }
  GPUADMIT_STATUS_FIELDS(GPUADMIT_SET, GPUADMIT_SET_IF)
  return out;
}

DeviceStatus from_api(const v1::DeviceStatus& in) {
  DeviceStatus out{.health = static_cast<Health>(in.health())};
  for (const v1::Use& use : in.uses()) {
    out.uses.push_back(from_api(use));
  }
  GPUADMIT_STATUS_FIELDS(GPUADMIT_READ, GPUADMIT_READ_IF)
  return out;
}

v1::Ending to_api(const Ending& in) {
  v1::Ending out;
  out.set_reason(static_cast<v1::Ending::Reason>(in.reason));
  out.set_message(in.message);
  return out;
}

Ending from_api(const v1::Ending& in) {
  return {static_cast<EndReason>(in.reason()), in.message()};
}

v1::Refusal to_api(const Refusal& in) {
  v1::Refusal out;
  out.set_reason(static_cast<v1::Refusal::Reason>(in.reason));
  out.set_waiting_can_help(in.waiting_can_help);
  out.set_message(in.message);
  for (const DeviceStatus& device : in.devices) {
    *out.add_devices() = to_api(device);
  }
  if (in.ending) {
    *out.mutable_ending() = to_api(*in.ending);
  }
  out.set_arithmetic(describe(in.devices));
  return out;
}

Refusal from_api(const v1::Refusal& in) {
  Refusal out{static_cast<RefusalReason>(in.reason()), in.waiting_can_help(), in.message()};
  if (in.has_ending()) {
    out.ending = from_api(in.ending());
  }
  for (const v1::DeviceStatus& device : in.devices()) {
    out.devices.push_back(from_api(device));
  }
  return out;
}

v1::GpuBackendDeviceStartupRecord to_api(const core::Record& in) {
  v1::GpuBackendDeviceStartupRecord out;
  put(in.facts, *out.mutable_facts());
  put(in.resource_profile, *out.mutable_resource_profile());
  put(in.memory_limit, *out.mutable_memory_limit());
  v1::MemoryOwnership& ownership = *out.mutable_memory_ownership();
  ownership.set_kind(in.memory_ownership.partition_bytes ? v1::MemoryOwnership::STATIC_PARTITION
                                                         : v1::MemoryOwnership::WHOLE_DEVICE);
  GPUADMIT_PUT(ownership, in.memory_ownership, partition_bytes);
  ownership.set_count_unattributed(in.memory_ownership.count_unattributed);
  v1::MemoryManagerInstallation& installation = *out.mutable_memory_manager_installation();
  installation.set_status(
      static_cast<v1::MemoryManagerInstallation::Status>(in.memory_manager_installation.status));
  installation.set_cause(in.memory_manager_installation.cause);
  installation.set_retry_can_help(in.memory_manager_installation.retry_can_help);
  GPUADMIT_RECORD_FIELDS(GPUADMIT_SET, GPUADMIT_SET_IF)
  return out;
}

core::Record from_api(const v1::GpuBackendDeviceStartupRecord& in) {
  core::Record out;
  get(in.facts(), out.facts);
  get(in.resource_profile(), out.resource_profile);
  out.memory_limit = get(in.memory_limit());
  out.memory_ownership = {GPUADMIT_GET(in.memory_ownership(), partition_bytes),
                          in.memory_ownership().count_unattributed()};
  const v1::MemoryManagerInstallation& installation = in.memory_manager_installation();
  out.memory_manager_installation = {static_cast<core::InstallationStatus>(installation.status()),
                                     installation.cause(), installation.retry_can_help()};
  GPUADMIT_RECORD_FIELDS(GPUADMIT_READ, GPUADMIT_READ_IF)
  return out;
}

v1::AcquireRequest later_fields_of(const core::Request& in) {
  v1::AcquireRequest out;
  GPUADMIT_LATER_REQUEST_FIELDS(GPUADMIT_SET, GPUADMIT_SET_IF)
  return out;
}

void read_later_fields(const v1::AcquireRequest& in, core::Request& out) {
  GPUADMIT_LATER_REQUEST_FIELDS(GPUADMIT_READ, GPUADMIT_READ_IF)
}

}  // namespace gpuadmit
