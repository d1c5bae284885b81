#include "daemon/probe/process_cache.h"

#include <sys/epoll.h>

#include <array>
#include <span>

#include "daemon/process/descriptors.h"
#include "daemon/process/users.h"
#include "os/cgroupfs.h"
#include "os/spawn.h"

namespace gpuadmit::probe {
namespace {

using Clock = std::chrono::steady_clock;

// An exit or a new parent is noticed at once, but nothing tells of a move to another cgroup.
constexpr Duration kCgroupsCachedFor = std::chrono::seconds(10);
// The kernel keeps 15 letters of "nvidia-cuda-mps-server", which stays when its clients have gone.
constexpr std::string_view kMpsServer = "nvidia-cuda-mps";

}  // namespace

ProcessCache::ProcessCache() : exits_(epoll_create1(EPOLL_CLOEXEC)) {}

// Gives no pidfd once descriptors are scarce: /proc and the driver need theirs, and a driver that
// calls select() cannot use a number above 1023.
os::Fd ProcessCache::watch(std::uint32_t watched, std::uint32_t for_pid) const {
  static const int end = std::min(daemon::descriptor_limit(), 1024) / 2;
  auto pidfd = os::open_pidfd(static_cast<pid_t>(watched));
  // It tells once, since a child of the driver's may keep the descriptor open after we close it.
  epoll_event event{.events = EPOLLIN | EPOLLONESHOT, .data = {.u32 = for_pid}};
  const bool is_watched = pidfd && pidfd->get() < end &&
                          epoll_ctl(exits_.get(), EPOLL_CTL_ADD, pidfd->get(), &event) == 0;
  return is_watched ? *std::move(pidfd) : os::Fd();
}

ProcessCache::Entry ProcessCache::look_up(const os::ProcessStat& stat) {
  Entry entry{stat};
  std::vector<core::ProcessId> lineage = os::ancestors_of(stat);
  lineage.insert(lineage.begin(), stat.id);
  for (const core::ProcessId& id : lineage) {
    entry.process.add_pids(id.pid);
    entry.process.add_start_ticks(id.start_ticks);
  }
  entry.process.set_name(stat.name);
  if (const auto status = os::read_status(stat.id.pid)) {
    entry.process.set_user(daemon::user_name(status->real_uid));
    entry.process.set_uid(status->real_uid);
  }
  return entry;
}

void ProcessCache::check(const ListedProcess& listed, Entry& entry) const {
  const std::uint32_t pid = listed.pid();
  // The pidfds are opened before /proc is read, so a match proves that no pid has been reused.
  if (!entry.parent_exit && entry.stat.parent != 0) {
    entry.own_exit = watch(pid, pid);
    entry.parent_exit = entry.own_exit ? watch(entry.stat.parent, pid) : os::Fd();
  }
  const auto stat = os::read_stat(pid);
  if (!stat || stat->id != entry.stat.id || stat->parent != entry.stat.parent ||
      stat->name != entry.stat.name) {
    entry = look_up(stat ? *stat : os::ProcessStat{.id = {pid, 0}});
  } else {
    entry.is_watched = static_cast<bool>(entry.parent_exit);
  }
  entry.process.set_bytes(listed.bytes());
  entry.process.set_graphics_only(listed.graphics_only());
}

void ProcessCache::read_cgroups(std::uint32_t pid, Entry& entry) {
  const std::vector<std::string> cgroups = os::read_cgroups(pid);
  entry.process.mutable_cgroups()->Assign(cgroups.begin(), cgroups.end());
  Processes one;
  *one.add_all() = entry.process;
  entry.serialized = one.SerializeAsString();
}

void ProcessCache::expire_exited() {
  constexpr int kAtOnce = 32;
  std::array<epoll_event, kAtOnce> events{};
  for (int count = kAtOnce; count == kAtOnce && !entries_.empty();) {
    count = epoll_wait(exits_.get(), events.data(), kAtOnce, 0);
    for (const epoll_event& event :
         std::span(events).first(static_cast<std::size_t>(std::max(count, 0)))) {
      if (const auto entry = entries_.find(std::uint32_t{event.data.u32});
          entry != entries_.end()) {
        entry->second.parent_exit = os::Fd();
        entry->second.is_watched = false;
      }
    }
  }
}

void ProcessCache::complete(Reading& reading) {
  const Clock::time_point now = Clock::now();
  for (const ListedProcess& listed : reading.listed()) {
    Entry& entry = entries_[listed.pid()];
    const bool is_known = entry.is_watched && listed.bytes() == entry.process.bytes() &&
                          listed.graphics_only() == entry.process.graphics_only();
    if (!is_known) {
      check(listed, entry);
    }
    if (!is_known || now >= entry.cgroups_valid_until) {
      read_cgroups(listed.pid(), entry);
      entry.cgroups_valid_until = now + kCgroupsCachedFor;
    }
    entry.is_listed = true;
    // Protobuf reads messages that follow each other as one, with their lists joined.
    reading.mutable_processes()->append(entry.serialized);
    reading.set_mps_serves(reading.mps_serves() || entry.stat.name == kMpsServer);
  }
  reading.clear_listed();
}

std::optional<bool> ProcessCache::is_in_proc(std::uint32_t pid) const {
  const auto entry = entries_.find(pid);
  return entry == entries_.end() ? std::nullopt
                                 : std::optional(entry->second.stat.id.start_ticks != 0);
}

void ProcessCache::fill(Reading& reading) {
  expire_exited();
  complete(reading);
  for (Reading& instance : *reading.mutable_instances()) {
    complete(instance);
  }
  std::erase_if(entries_, [](const auto& known) { return !known.second.is_listed; });
  for (auto& [pid, entry] : entries_) {
    entry.is_listed = false;
  }
}

}  // namespace gpuadmit::probe
