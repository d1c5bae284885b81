#include "daemon/process/users.h"

#include <grp.h>
#include <pwd.h>

#include <map>
#include <mutex>
#include <vector>

#include "core/text.h"

namespace gpuadmit::daemon {
namespace {

constexpr std::size_t kMostRemembered = 4096;

// Calls one of the getpwnam_r family with a buffer that is large enough, and then `use`.
template <class Entry, class Key, class Use>
void look_up(int (*function)(Key, Entry*, char*, std::size_t, Entry**), Key key, Use use) {
  Entry entry{};
  Entry* found = nullptr;
  std::vector<char> buffer(4096);
  while (function(key, &entry, buffer.data(), buffer.size(), &found) == ERANGE) {
    buffer.resize(2 * buffer.size());
  }
  if (found != nullptr) {
    use(entry);
  }
}

}  // namespace

std::string user_name(std::uint32_t uid) {
  static std::mutex mutex;
  static std::map<std::uint32_t, std::string> names;
  const std::scoped_lock lock(mutex);
  if (names.size() > kMostRemembered) {
    names.clear();
  }
  const auto [entry, is_new] = names.try_emplace(uid, cat(uid));
  std::string& name = entry->second;
  if (is_new) {
    look_up(getpwuid_r, uid, [&](const passwd& user) { name = printable(user.pw_name); });
  }
  return name;
}

std::optional<std::uint32_t> find_user(const std::string& name) {
  auto uid = parse_integer<std::uint32_t>(name);
  if (!uid) {
    look_up(getpwnam_r, name.c_str(), [&](const passwd& user) { uid = user.pw_uid; });
  }
  return uid;
}

std::optional<std::uint32_t> find_group(const std::string& name) {
  auto gid = parse_integer<std::uint32_t>(name);
  if (!gid) {
    look_up(getgrnam_r, name.c_str(), [&](const group& entry) { gid = entry.gr_gid; });
  }
  return gid;
}

}  // namespace gpuadmit::daemon
