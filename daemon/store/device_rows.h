// The daemon's own state and its devices as rows of the database, and back.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <vector>

#include "core/account/account.h"
#include "core/device/health.h"
#include "daemon/store/database.h"

namespace gpuadmit::store {

struct DaemonState {
  std::uint64_t backend_generation = 0;
  std::string boot_id;
  bool detached = false;
  std::set<core::ProcessId> detachers;  // each keeps the daemon detached while it lives

  [[nodiscard]] bool is_detached() const { return detached || !detachers.empty(); }
};

struct DeviceState {
  std::int64_t key = 0;
  core::DeviceId id;
  std::shared_ptr<const core::Record> record;
  bool retired = false;
  std::optional<std::uint32_t> nvml_index;
  core::DeviceHealth health;
};

struct Attributions {
  std::vector<core::Attribution> processes;
  Bytes use_without_holders = kMaxBytes;  // where it is unknown
};

Row row_of(const DaemonState& daemon);
Row row_of(const DeviceState& device);
Row row_of(std::int64_t key, const core::DeviceId& device, const core::Record& record);
Row row_of(std::int64_t device_key, const Attributions& attributions);

// Where one fails, it has still given the rows before the bad one.
Status read_daemon(Database& database, DaemonState& daemon);
Status read_devices(Database& database, std::vector<DeviceState>& devices);
Status read_attributions(Database& database, std::map<std::int64_t, Attributions>& by_device_key);

}  // namespace gpuadmit::store
