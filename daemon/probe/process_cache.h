// Who the processes on one GPU are. The driver gives only their pids.
//
// Reading /proc for each of them would be the largest cost of a sample. So one that has not changed
// its size is not read again while pidfds show that it and its parent live, but for its cgroups.
#pragma once

#include <chrono>
#include <map>
#include <optional>

#include "daemon/probe/probe.pb.h"
#include "os/files.h"
#include "os/procfs.h"

namespace gpuadmit::probe {

class ProcessCache {
 public:
  ProcessCache();

  // Turns the listed pids of the reading and of its instances into their processes.
  void fill(Reading& reading);
  // Of a pid in the last reading: whether /proc has it. Nothing for any other pid.
  [[nodiscard]] std::optional<bool> is_in_proc(std::uint32_t pid) const;

 private:
  struct Entry {
    os::ProcessStat stat;
    Process process;
    std::string serialized;  // a Processes with only that
    os::Fd own_exit;
    os::Fd parent_exit;
    bool is_watched = false;  // the pidfds are proven to be those of this process and its parent
    std::chrono::steady_clock::time_point cgroups_valid_until;
    bool is_listed = false;
  };

  static Entry look_up(const os::ProcessStat& stat);
  [[nodiscard]] os::Fd watch(std::uint32_t watched, std::uint32_t for_pid) const;
  void check(const ListedProcess& listed, Entry& entry) const;
  // Also serializes the entry.
  static void read_cgroups(std::uint32_t pid, Entry& entry);
  void expire_exited();
  void complete(Reading& reading);

  os::Fd exits_;  // an epoll of the entries' pidfds
  std::map<unsigned, Entry> entries_;
};

}  // namespace gpuadmit::probe
