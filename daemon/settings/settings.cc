#include "daemon/settings/settings.h"

#include <arpa/inet.h>

#include <algorithm>

#include "core/base/check.h"
#include "daemon/settings/access.h"
#include "daemon/settings/class_files.h"
#include "daemon/settings/device_settings.h"

namespace gpuadmit::daemon {
namespace {

using core::TomlTable;

// The default folder need not exist, even where the config names it.
std::vector<core::ClassFile> admin_classes(const TomlTable& table, const std::string& directory,
                                           const std::string& usual) {
  if (directory == usual && !os::exists(directory)) {
    return {};
  }
  auto files = read_class_files(directory);
  if (!files) {
    table.fail("class_dir", files.error().message);
    return {};
  }
  return *std::move(files);
}

void read_daemon(const TomlTable& table, const std::string& usual_class_dir, Settings& settings) {
  settings.class_dir = table.text("class_dir").value_or(usual_class_dir);
  if (!settings.class_dir.starts_with('/')) {
    settings.class_dir = cat(os::parent_of(settings.file), "/", settings.class_dir);
  }
  settings.sample_interval = table.duration("sample_interval").value_or(settings.sample_interval);
  if (settings.sample_interval < Duration(10) || settings.sample_interval > std::chrono::hours(1)) {
    table.fail("sample_interval", "must be from 10ms to 1h");
  }
  const std::map<std::string, LogLevel> levels = {{"debug", LogLevel::kDebug},
                                                  {"info", LogLevel::kInfo},
                                                  {"warning", LogLevel::kWarning},
                                                  {"error", LogLevel::kError}};
  const auto level = levels.find(lowercase(table.text("log_level").value_or("info")));
  if (level == levels.end()) {
    table.fail("log_level", R"(must be "debug", "info", "warning" or "error")");
  } else {
    settings.log_level = level->second;
  }
}

void read_rule(const TomlTable& table, Settings& settings) {
  core::DeviceSettings own =
      read_device_settings(table, settings.defaults, settings.classes, settings.file);
  table.require({"match"});
  const auto match = core::Selector::parse(table.text("match").value_or(""));
  if (!match) {
    table.fail("match", match.error().message);
  } else if (match->is_ordinal()) {
    table.fail("match", "is an ordinal, and ordinals shift; give a UUID or a PCI address");
  } else {
    settings.rules.push_back({*match, cat(printable(settings.file), ":", table.line("match")),
                              std::move(own), read_users(table, settings)});
  }
}

void read_queue(const TomlTable& table, Settings& settings) {
  read_duration_or_forever(table, "hold", settings.limits.hold);
  settings.limits.fair_share = table.boolean("fair_share").value_or(false);
  const std::string placement = lowercase(table.text("placement").value_or("spread"));
  settings.packs = placement == "pack";
  if (!settings.packs && placement != "spread") {
    table.fail("placement", R"(must be "spread" or "pack")");
  }
}

void read_metrics(const TomlTable& table, Settings& settings) {
  settings.most_users_in_metrics =
      table.count("most_users", 0, 10'000).value_or(settings.most_users_in_metrics);
  const auto address = table.text("listen");
  if (!address) {
    return;
  }
  const std::size_t colon = std::min(address->rfind(':'), address->size());
  std::string host = lowercase(address->substr(0, colon));
  host = host == "localhost" ? "127.0.0.1" : host;
  const auto port =
      parse_integer<std::uint16_t>(address->substr(std::min(colon + 1, address->size())));
  in6_addr parsed{};
  const bool is_address =
      host.starts_with('[') && host.ends_with(']')
          ? inet_pton(AF_INET6, host.substr(1, host.size() - 2).c_str(), &parsed) == 1
          : inet_pton(AF_INET, host.c_str(), &parsed) == 1;
  if (!is_address || port.value_or(0) == 0 || host.find('\0') != std::string::npos) {
    table.fail("listen",
               R"(must be an IP address and a port, like "127.0.0.1:9402" or "[::1]:9402")");
  }
  settings.metrics_address = cat(host, ":", port.value_or(0));
}

void read_health(const TomlTable& table, core::XidClasses& xids) {
  const auto fatal = table.counts("fatal_xids");
  const auto application = table.counts("application_xids");
  if (fatal) {
    xids.fatal = {fatal->begin(), fatal->end()};
    xids.fatal_without_action.clear();
    std::erase_if(xids.application, [&](std::uint32_t xid) { return xids.fatal.contains(xid); });
  }
  if (application) {
    xids.application = {application->begin(), application->end()};
    for (const std::uint32_t xid : *application) {
      xids.fatal_without_action.erase(xid);
      if (xids.fatal.erase(xid) > 0 && fatal) {
        table.fail("application_xids", cat(xid, " is in fatal_xids too"));
      }
    }
  }
}

std::map<std::string_view, std::uint32_t*> limits_by_key(Settings& settings) {
  core::Limits& limits = settings.limits;
  return {{"connections", &settings.connections.total},
          {"connections_per_user", &settings.connections.per_user},
          {"waiters", &limits.waiters},
          {"waiters_per_user", &limits.waiters_per_user},
          {"grants", &limits.grants},
          {"grants_per_user", &limits.grants_per_user},
          {"watchers", &settings.watchers.total},
          {"watchers_per_user", &settings.watchers.per_user},
          {"request_ids", &limits.request_ids},
          {"request_ids_per_user", &limits.request_ids_per_user},
          {"events", &settings.most_events}};
}

void read_limits(const TomlTable& table, Settings& settings) {
  for (const auto& [key, target] : limits_by_key(settings)) {
    *target = table.count(key, 1, 1'000'000).value_or(*target);
  }
}

using Keys = std::vector<std::string_view>;
using Sections = std::map<std::string_view, Keys>;

// A key under the wrong header is told where it belongs, and any other what it is nearest to.
void check_keys(const TomlTable& table, const Keys& own, const Sections& sections) {
  for (const auto& [name, keys] : sections) {
    for (const std::string_view key : keys) {
      if (table.has(key) && std::ranges::find(own, key) == own.end()) {
        table.fail(key,
                   cat("belongs under ", name == "device" ? "[[device]]" : cat("[", name, "]")));
      }
    }
  }
  table.allow_only(own);
}

void check_keys(const TomlTable& root, Settings& settings) {
  Sections sections = {{"daemon", {"class_dir", "sample_interval", "log_level"}},
                       {"defaults", device_keys()},
                       {"device", device_keys()},
                       {"access",
                        {"priority_ceiling", "priority_ceilings", "admin_group", "default_quota",
                         "quotas", "count_foreign", "max_gate_timeout", "max_grace", "max_time"}},
                       {"queue", {"hold", "placement", "fair_share"}},
                       {"run", {"enforce"}},
                       {"metrics", {"listen", "most_users"}},
                       {"health", {"fatal_xids", "application_xids"}}};
  sections["device"].insert(sections["device"].end(), {"match", "users"});
  for (const auto& [key, target] : limits_by_key(settings)) {
    sections["limits"].push_back(key);
  }
  Keys names;
  for (const auto& [name, keys] : sections) {
    names.push_back(name);
  }
  check_keys(root, names, sections);
  for (const auto& [name, keys] : sections) {
    for (const TomlTable& table :
         name == "device" ? root.tables(name) : std::vector{root.table(name)}) {
      check_keys(table, keys, sections);
    }
  }
}

// Null where there is none.
Result<const DeviceRule*> rule_for(const std::vector<DeviceRule>& rules,
                                   const core::DeviceName& name) {
  const DeviceRule* found = nullptr;
  for (const DeviceRule& rule : rules) {
    if (!rule.match.matches(name)) {
      continue;
    }
    if (found != nullptr) {
      return invalid(rule.origin, ": device.match: ", name.uuid, " is matched at ", found->origin,
                     " too; give each GPU one [[device]] table");
    }
    found = &rule;
  }
  return found;
}

Result<const DeviceRule*> rule_of_parent(const std::vector<DeviceRule>& rules,
                                         const core::DeviceFacts& instance) {
  return rule_for(rules,
                  {instance.mig_instance.value().parent, 0, instance.pci_address.value_or("")});
}

// A MIG instance without a table of its own has its parent's.
Result<const DeviceRule*> rule_for(const std::vector<DeviceRule>& rules, const core::DeviceId& id,
                                   const core::DeviceFacts& facts) {
  GPUADMIT_ASSIGN(const DeviceRule* const own, rule_for(rules, core::name_of(id, 0, facts)));
  if (own == nullptr && facts.mig_instance) {
    return rule_of_parent(rules, facts);
  }
  return own;
}

Result<core::DeviceSettings> settings_for(const Settings& settings, const core::DeviceId& id,
                                          const core::DeviceFacts& facts) {
  GPUADMIT_ASSIGN(const DeviceRule* const rule, rule_for(settings.rules, id, facts));
  return rule == nullptr ? settings.defaults : rule->settings;
}

}  // namespace

Result<Settings> parse_settings(const std::string& file, std::string_view text,
                                const std::string& folder) {
  const std::string usual_class_dir = folder + "/classes";
  Settings settings{.file = file};
  const TomlTable root = TomlTable::parse(text);
  check_keys(root, settings);
  const TomlTable daemon = root.table("daemon");
  read_daemon(daemon, usual_class_dir, settings);
  GPUADMIT_ASSIGN(settings.classes, core::ClassCatalog::build(
                                        admin_classes(daemon, settings.class_dir, usual_class_dir),
                                        shipped_classes()));
  settings.defaults = read_device_settings(root.table("defaults"), {}, settings.classes, file);
  for (const TomlTable& table : root.tables("device")) {
    read_rule(table, settings);
  }
  read_access(root.table("access"), settings);
  read_queue(root.table("queue"), settings);
  settings.enforce_by_default = root.table("run").boolean("enforce").value_or(false);
  read_metrics(root.table("metrics"), settings);
  read_health(root.table("health"), settings.xids);
  read_limits(root.table("limits"), settings);
  if (const auto& error = root.error()) {
    return invalid(error->message(file));
  }
  return settings;
}

Result<Settings> load_settings(const ConfigSource& source) {
  const std::string path = source.file.value_or(source.folder + "/config.toml");
  const auto text = os::read_file(path, core::kMaxTomlBytes);
  if (text) {
    return parse_settings(os::absolute(path), *text, source.folder);
  }
  if (!source.file && text.error().code == ErrorCode::kNotFound) {
    return parse_settings("", "", source.folder);
  }
  return source.file ? prefixed("--config", text.error()) : text.error();
}

std::int32_t Settings::ceiling_of(const core::Owner& owner) const {
  if (const auto own = ceilings_by_uid.find(owner.uid); own != ceilings_by_uid.end()) {
    return own->second;
  }
  std::optional<std::int32_t> highest;
  for (const auto& [gid, ceiling] : ceilings_by_gid) {
    if (std::ranges::count(owner.groups, gid) > 0) {
      highest = std::max(highest.value_or(0), ceiling);
    }
  }
  return highest.value_or(priority_ceiling);
}

// An instance whose own table names no users is still kept for those that its parent's names.
core::Users Settings::users_of(const core::DeviceId& id, const core::Record& record) const {
  const core::DeviceFacts& facts = record.facts;
  auto rule = rule_for(rules, id, facts);
  if (rule && *rule != nullptr && (*rule)->users.names.empty() && facts.mig_instance) {
    rule = rule_of_parent(rules, facts);
  }
  if (!rule) {
    return {.names = {"nobody, while it has two [[device]] tables"}};
  }
  return *rule != nullptr ? (*rule)->users : core::Users();
}

Result<core::Record> Settings::record_for(const core::DeviceId& id,
                                          const core::DiscoveredDevice& device) const {
  const Settings& source = frozen ? *frozen : *this;
  GPUADMIT_ASSIGN(const core::DeviceSettings own, settings_for(source, id, device.facts));
  return core::make_record(device, own, source.classes);
}

Result<std::vector<std::string>> Settings::frozen_changes(
    const Settings& before, const core::DeviceId& id, const core::DiscoveredDevice& device) const {
  GPUADMIT_ASSIGN(const core::Record record, record_for(id, device));
  const Result<core::Record> old = before.record_for(id, device);
  if (!old) {
    return std::vector<std::string>{"every setting"};
  }
  std::vector<std::string> keys = keys_that_differ(*old, record);
  if (settings_for(before, id, device.facts)->enabled !=
      settings_for(*this, id, device.facts)->enabled) {
    keys.emplace_back("enabled");
  } else if (keys.empty() && *old != record) {
    keys.emplace_back("the class file");
  }
  return keys;
}

std::vector<std::string> Settings::unmatched(const std::vector<core::DeviceName>& devices) const {
  std::vector<std::string> found = unknown_names;
  for (const DeviceRule& rule : rules) {
    if (std::ranges::none_of(devices, [&](const auto& one) { return rule.match.matches(one); })) {
      found.push_back(
          cat(rule.origin, ": device.match: ", quote(rule.match.text()), " matches no GPU"));
    }
  }
  std::vector<std::string_view> models(devices.size());
  std::ranges::transform(devices, models.begin(), &core::DeviceName::model);
  std::ranges::move(classes.unmatched(models), std::back_inserter(found));
  return found;
}

}  // namespace gpuadmit::daemon
