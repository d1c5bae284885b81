#include "daemon/process/users.h"

#include <grp.h>
#include <pwd.h>

#include <atomic>
#include <future>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "core/base/text.h"

namespace gpuadmit::daemon {
namespace {

constexpr std::size_t kMostRemembered = 4096;
constexpr int kMostUnderWay = 8;
constexpr std::chrono::milliseconds kLookupTimeout{500};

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
  struct Lookup {
    std::shared_future<std::string> name;
    std::chrono::steady_clock::time_point deadline;
  };
  static std::mutex mutex;
  static std::map<std::uint32_t, Lookup> lookups;
  static std::atomic<int> under_way{0};
  std::unique_lock lock(mutex);
  if (lookups.size() > kMostRemembered) {
    lookups.clear();
  }
  if (!lookups.contains(uid)) {
    if (under_way >= kMostUnderWay) {
      return cat(uid);
    }
    ++under_way;
    std::packaged_task<std::string()> task([uid] {
      std::string name = cat(uid);
      look_up(getpwuid_r, uid, [&](const passwd& user) { name = printable(user.pw_name); });
      --under_way;
      return name;
    });
    lookups[uid] = {task.get_future(), std::chrono::steady_clock::now() + kLookupTimeout};
    std::thread(std::move(task)).detach();
  }
  const Lookup lookup = lookups[uid];
  lock.unlock();
  const bool is_known = lookup.name.wait_until(lookup.deadline) == std::future_status::ready;
  return is_known ? lookup.name.get() : cat(uid);
}

std::vector<std::uint32_t> groups_of(std::uint32_t uid) {
  std::vector<gid_t> groups;
  look_up(getpwuid_r, uid, [&](const passwd& user) {
    int count = 0;
    while (getgrouplist(user.pw_name, user.pw_gid, groups.data(), &count) < 0) {
      groups.resize(static_cast<std::size_t>(count));
    }
    groups.resize(static_cast<std::size_t>(count));
  });
  return groups;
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
