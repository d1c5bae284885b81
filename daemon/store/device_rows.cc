#include "daemon/store/device_rows.h"

#include "daemon/store/process_row.h"
#include "proto/convert.h"
#include "proto/fields.h"

// clang-format off
#define GPUADMIT_HEALTH_FIELDS(X, OPTIONAL) \
  X(generation) X(drained) X(drain_action) X(declared_reset) X(persistence_mode) \
  OPTIONAL(energy_millijoules)
// clang-format on

namespace gpuadmit::store {
namespace {

void put(const core::DeviceHealth& in, state::Device& out) {
  if (in.fault) {
    out.set_fault_source(static_cast<std::uint32_t>(in.fault->source));
    out.set_fault_cause(in.fault->cause);
  }
  if (in.resetter) {
    *out.mutable_resetter() = to_row(*in.resetter);
  }
  out.set_boot_id(in.incarnation.boot_id);
  out.set_driver_version(in.incarnation.driver_version);
  GPUADMIT_PUT(out, in.incarnation, mig_mode);
  out.set_parent_generation(in.incarnation.parent_generation);
  GPUADMIT_HEALTH_FIELDS(GPUADMIT_SET, GPUADMIT_SET_IF)
}

void get(const state::Device& in, core::DeviceHealth& out) {
  if (in.fault_source() != 0) {
    out.fault = core::Fault{static_cast<core::FaultSource>(in.fault_source()), in.fault_cause()};
  }
  if (in.has_resetter()) {
    out.resetter = from_row(in.resetter());
  }
  out.incarnation = {in.boot_id(), in.driver_version(), GPUADMIT_GET(in, mig_mode),
                     in.parent_generation()};
  GPUADMIT_HEALTH_FIELDS(GPUADMIT_READ, GPUADMIT_READ_IF)
}

}  // namespace

Row row_of(const DaemonState& daemon) {
  state::Daemon out;
  out.set_backend_generation(daemon.backend_generation);
  out.set_boot_id(daemon.boot_id);
  out.set_detached(daemon.detached);
  for (const core::ProcessId& process : daemon.detachers) {
    *out.add_detachers() = to_row(process);
  }
  return {Table::kDaemon, 0, out.SerializeAsString()};
}

Status read_daemon(Database& database, DaemonState& daemon) {
  const auto take = [&](std::int64_t /*key*/, const state::Daemon& in) {
    daemon = {in.backend_generation(), in.boot_id(), in.detached()};
    for (const state::Process& process : in.detachers()) {
      daemon.detachers.insert(from_row(process));
    }
    return true;
  };
  return scan_as<state::Daemon>(database, Table::kDaemon, -1, take);
}

Row row_of(const DeviceState& device) {
  state::Device out;
  out.set_id(device.id);
  *out.mutable_record() = to_api(*device.record);
  out.set_retired(device.retired);
  GPUADMIT_PUT(out, device, nvml_index);
  put(device.health, out);
  return {Table::kDevices, device.key, out.SerializeAsString()};
}

Status read_devices(Database& database, std::vector<DeviceState>& devices) {
  const auto take = [&](std::int64_t key, const state::Device& in) {
    devices.push_back({key, in.id(), std::make_shared<core::Record>(from_api(in.record())),
                       in.retired(), GPUADMIT_GET(in, nvml_index)});
    get(in, devices.back().health);
    return true;
  };
  return scan_as<state::Device>(database, Table::kDevices, -1, take);
}

Row row_of(std::int64_t key, const core::DeviceId& device, const core::Record& record) {
  state::Record out;
  out.set_device(device);
  *out.mutable_record() = to_api(record);
  return {Table::kRecords, key, out.SerializeAsString()};
}

Row row_of(std::int64_t device_key, const Attributions& attributions) {
  state::Attributions out;
  out.set_use_without_holders(attributions.use_without_holders);
  for (const core::Attribution& attribution : attributions.processes) {
    state::Attributions::One& one = *out.add_processes();
    *one.mutable_process() = to_row(attribution.process);
    if (attribution.holder) {
      *one.mutable_holder() = to_row(*attribution.holder);
    }
    one.set_orphan(attribution.orphan);
  }
  return {Table::kAttributions, device_key, out.SerializeAsString()};
}

Status read_attributions(Database& database, std::map<std::int64_t, Attributions>& by_device_key) {
  const auto take = [&](std::int64_t key, const state::Attributions& in) {
    Attributions& out = by_device_key[key];
    out.use_without_holders = GPUADMIT_GET(in, use_without_holders).value_or(kMaxBytes);
    for (const state::Attributions::One& one : in.processes()) {
      out.processes.push_back(
          {from_row(one.process()),
           one.has_holder() ? std::optional(from_row(one.holder())) : std::nullopt, one.orphan()});
    }
    return true;
  };
  return scan_as<state::Attributions>(database, Table::kAttributions, -1, take);
}

}  // namespace gpuadmit::store
