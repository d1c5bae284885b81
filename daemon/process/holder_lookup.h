// Looks up the process or cgroup that a request names, on a thread of its own so that the ledger
// never waits.
#pragma once

#include "daemon/base/loop.h"
#include "daemon/process/caller.h"

namespace gpuadmit::daemon {

struct NamedHolder {
  core::Owner owner;
  std::optional<Process> process;  // nothing: it is a cgroup
  os::Fd pidfd;                    // missing if it could not be opened
  std::string cgroup;
  std::uint64_t cgroup_inode = 0;  // 0: it does not exist yet
};

class HolderLookup {
 public:
  explicit HolderLookup(Loop& loop) : loop_(loop) {}

  // Finds the cgroup, or if that is empty the process, provided that the caller may bind it.
  // `on_found` runs on the loop that was given to the constructor, unless the returned task, which
  // cancels the lookup, has run there first.
  Loop::Task find(Caller caller, std::uint32_t pid, std::string cgroup,
                  std::function<void(Result<NamedHolder>&)> on_found);

 private:
  Loop& loop_;
  Loop worker_;
  LoopThread thread_{worker_};
};

}  // namespace gpuadmit::daemon
