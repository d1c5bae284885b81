#include "daemon/probe/process_cache.h"

#include <poll.h>

#include "daemon/process/descriptors.h"
#include "daemon/process/users.h"
#include "os/cgroupfs.h"
#include "os/spawn.h"

namespace gpuadmit::probe {
namespace {

using Clock = std::chrono::steady_clock;

// An exit or a new parent is noticed at once, so only a change of name or of cgroup can go unseen
// this long.
constexpr Duration kLongestCached = std::chrono::seconds(10);
// The kernel keeps 15 letters of "nvidia-cuda-mps-server", which stays when its clients have gone.
constexpr std::string_view kMpsServer = "nvidia-cuda-mps";

// Gives no pidfd once descriptors are scarce: /proc and the driver need theirs, and a driver that
// calls select() cannot use a number above 1023.
os::Fd watch(std::uint32_t pid) {
  static const int end = std::min(daemon::descriptor_limit(), 1024) / 2;
  auto pidfd = os::open_pidfd(static_cast<pid_t>(pid));
  return pidfd && pidfd->get() < end ? *std::move(pidfd) : os::Fd();
}

}  // namespace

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

void ProcessCache::check(unsigned pid, Entry& entry) {
  // The pidfds are opened before /proc is read, so a match proves that no pid has been reused.
  if (!entry.parent_exit && entry.stat.parent != 0) {
    entry.own_exit = watch(pid);
    entry.parent_exit = entry.own_exit ? watch(entry.stat.parent) : os::Fd();
  }
  const auto stat = os::read_stat(pid);
  if (!stat || stat->id != entry.stat.id || stat->parent != entry.stat.parent ||
      stat->name != entry.stat.name) {
    entry = look_up(stat ? *stat : os::ProcessStat{.id = {pid, 0}});
  } else if (entry.parent_exit) {
    entry.valid_until = Clock::now() + kLongestCached;
  }
  const std::vector<std::string> cgroups = os::read_cgroups(pid);
  entry.process.mutable_cgroups()->Assign(cgroups.begin(), cgroups.end());
}

void ProcessCache::expire_exited() {
  std::vector<Entry*> watched;
  std::vector<pollfd> exits;
  for (auto& [pid, entry] : entries_) {
    if (entry.parent_exit) {
      watched.push_back(&entry);
      exits.push_back({entry.own_exit.get(), POLLIN});
      exits.push_back({entry.parent_exit.get(), POLLIN});
    }
  }
  const bool failed = !exits.empty() && poll(exits.data(), exits.size(), 0) < 0;
  for (std::size_t i = 0; i < exits.size(); ++i) {
    if (failed || exits[i].revents != 0) {
      watched[i / 2]->parent_exit = os::Fd();
      watched[i / 2]->valid_until = {};
    }
  }
}

void ProcessCache::complete(Reading& reading) {
  for (Process& listed : *reading.mutable_processes()) {
    Entry& entry = entries_[listed.pids(0)];
    if (listed.bytes() != entry.process.bytes() || Clock::now() >= entry.valid_until) {
      check(listed.pids(0), entry);
    }
    entry.is_listed = true;
    entry.process.set_bytes(listed.bytes());
    entry.process.set_graphics_only(listed.graphics_only());
    listed = entry.process;
    reading.set_mps_serves(reading.mps_serves() || listed.name() == kMpsServer);
  }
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
