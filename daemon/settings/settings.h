// The config file and the class files, read and checked.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/device/capacity.h"
#include "core/device/health.h"
#include "core/device/selector.h"
#include "core/grants/device.h"
#include "core/grants/limits.h"
#include "daemon/base/log.h"
#include "daemon/base/swappable.h"
#include "os/paths.h"

namespace gpuadmit::daemon {

// A bound on the whole, and a lower one for each user.
struct SharedLimit {
  std::uint32_t total = 0;
  std::uint32_t per_user = 0;
};

// One [[device]] table, with the defaults filled in.
struct DeviceRule {
  core::Selector match;
  std::string origin;  // "FILE:LINE"
  core::DeviceSettings settings;
  core::Users users;
};

struct Settings {
  std::string file;  // empty where there is none
  Duration sample_interval = std::chrono::seconds(1);
  LogLevel log_level = LogLevel::kInfo;
  std::string class_dir;
  core::ClassCatalog classes;
  core::DeviceSettings defaults;
  std::vector<DeviceRule> rules;
  std::int32_t priority_ceiling = 0;
  std::map<std::uint32_t, std::int32_t> ceilings_by_uid;
  std::map<std::uint32_t, std::int32_t> ceilings_by_gid;
  Duration max_time = kForever;
  bool packs = false;                                 // requests that ask for neither placement
  Duration max_gate_timeout = std::chrono::hours(1);  // of a user who is no admin
  Duration max_grace = std::chrono::minutes(10);      // of a recall, and of lingering
  std::optional<std::uint32_t> admin_gid;
  bool enforce_by_default = false;  // for `gpuadmit run`
  std::string metrics_address;      // empty: no metrics
  std::uint32_t most_users_in_metrics = 100;
  core::XidClasses xids;
  core::Limits limits;
  SharedLimit connections{4096, 1024};
  SharedLimit watchers{8192, 2048};
  std::uint32_t most_events = 50000;
  std::vector<std::string> unknown_names;  // a warning for each user or group that does not exist
  // After a reload, the settings of the daemon's start, from which records are still made.
  std::shared_ptr<const Settings> frozen;
  std::vector<std::string> awaiting_restart;

  // The user's own, else the highest of the user's groups, else priority_ceiling.
  [[nodiscard]] std::int32_t ceiling_of(const core::Owner& owner) const;
  [[nodiscard]] core::Users users_of(const core::DeviceId& id, const core::Record& record) const;
  // The keys that would give the device another record than `before` does.
  [[nodiscard]] Result<std::vector<std::string>> frozen_changes(
      const Settings& before, const core::DeviceId& id, const core::DiscoveredDevice& device) const;

  // A MIG instance without a [[device]] table of its own has its parent's.
  [[nodiscard]] Result<core::Record> record_for(const core::DeviceId& id,
                                                const core::DiscoveredDevice& device) const;
  // The unknown names, and each [[device]] table or model's class that matches no such device.
  [[nodiscard]] std::vector<std::string> unmatched(
      const std::vector<core::DeviceName>& devices) const;
};

// The one place from which the parts of a running daemon read their settings, anew at each use.
using CurrentSettings = Swappable<Settings>;

struct ConfigSource {
  std::optional<std::string> file;  // without it, config.toml in the folder if that exists
  std::string folder = os::parent_of(os::kDefaultConfig);
};

// `folder` has the default class_dir.
Result<Settings> parse_settings(const std::string& file, std::string_view text,
                                const std::string& folder = ConfigSource().folder);
Result<Settings> load_settings(const ConfigSource& source);

}  // namespace gpuadmit::daemon
