#include "daemon/settings/access.h"

#include <limits>

#include "core/base/text.h"
#include "daemon/process/users.h"
#include "daemon/settings/device_settings.h"

namespace gpuadmit::daemon {
namespace {

using core::TomlTable;

// Accounts get deleted, and that must not keep the daemon from starting.
void warn(Settings& settings, const std::string& key, std::uint32_t line,
          const std::string& problem) {
  settings.unknown_names.push_back(core::TomlError{key, line, problem}.message(settings.file));
}

// "alice" or "@vision".
struct Name {
  explicit Name(std::string_view written)
      : is_group(trim(written).starts_with('@')),
        text(trim(written).substr(is_group ? 1 : 0)),
        id(is_group ? find_group(text) : find_user(text)) {}

  [[nodiscard]] std::string missing() const {
    return cat("there is no ", is_group ? "group " : "user ", quote(text));
  }

  bool is_group;
  std::string text;
  std::optional<std::uint32_t> id;
};

std::int32_t read_ceiling(const TomlTable& table, std::string_view key) {
  return static_cast<std::int32_t>(
      table.integer(key, 0, std::numeric_limits<std::int32_t>::max()).value_or(0));
}

void read_ceilings(const TomlTable& ceilings, Settings& settings) {
  for (const std::string& key : ceilings.keys()) {
    const Name name(key);
    const std::int32_t ceiling = read_ceiling(ceilings, key);
    auto& by_id = name.is_group ? settings.ceilings_by_gid : settings.ceilings_by_uid;
    if (!name.id) {
      warn(settings, "access.priority_ceilings", ceilings.line(key),
           name.missing() + ", so this ceiling is not used");
    } else if (!by_id.emplace(*name.id, ceiling).second) {
      ceilings.fail(key,
                    cat("is a second ceiling for ", name.is_group ? "gid " : "uid ", *name.id));
    }
  }
}

void read_quotas(const TomlTable& quotas, Settings& settings) {
  for (const std::string& user : quotas.keys()) {
    const auto uid = find_user(user);
    const Bytes bytes = read_size(quotas, user).value_or(0);
    if (!uid) {
      warn(settings, "access.quotas", quotas.line(user),
           cat("there is no user ", quote(user), ", so this quota is not used",
               user.starts_with('@') ? "; a quota is one user's, and never a group's" : ""));
    } else if (!settings.limits.quota_bytes.emplace(*uid, bytes).second) {
      quotas.fail(user, cat("is a second quota for uid ", *uid));
    }
  }
}

}  // namespace

void read_duration_or_forever(const TomlTable& table, std::string_view key, Duration& span) {
  span = table.is_word(key, "forever") ? kForever : table.duration(key).value_or(span);
  if (span == Duration::zero()) {
    table.fail(key, R"(must be above 0, or "forever")");
  }
}

void read_access(const TomlTable& table, Settings& settings) {
  settings.priority_ceiling = read_ceiling(table, "priority_ceiling");
  read_ceilings(table.table("priority_ceilings"), settings);
  if (const auto group = table.text("admin_group")) {
    settings.admin_gid = find_group(*group);
    if (!settings.admin_gid) {
      warn(settings, "access.admin_group", table.line("admin_group"),
           cat("there is no group ", quote(*group), ", so it makes nobody an admin"));
    }
  }
  read_duration_or_forever(table, "max_gate_timeout", settings.max_gate_timeout);
  read_duration_or_forever(table, "max_grace", settings.max_grace);
  read_duration_or_forever(table, "max_time", settings.max_time);
  settings.limits.count_foreign = table.boolean("count_foreign").value_or(false);
  settings.limits.default_quota_bytes = read_size(table, "default_quota");
  read_quotas(table.table("quotas"), settings);
}

core::Users read_users(const TomlTable& device, Settings& settings) {
  core::Users users;
  for (const std::string& written : device.words("users").value_or(users.names)) {
    users.names.emplace_back(trim(written));
    const Name name(written);
    if (name.text.empty() || name.text.find(',') != std::string::npos) {
      device.fail("users", cat(quote(written), R"( is not one name; write ["alice", "@vision"])"));
    } else if (users.names.back() == core::kPodsUser) {
      users.uids.insert(core::kPodsUid);
    } else if (name.id) {
      (name.is_group ? users.gids : users.uids).insert(*name.id);
    } else {
      warn(settings, "device.users", device.line("users"),
           name.missing() + ", so it lets nobody in");
    }
  }
  if (device.has("users") && users.names.empty()) {
    device.fail("users", "is empty; leave it out to allow everyone, or write enabled = false");
  }
  return users;
}

}  // namespace gpuadmit::daemon
