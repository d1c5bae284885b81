// Looks up the process that a request names, on a thread of its own so that the ledger never waits.
#pragma once

#include "daemon/base/loop.h"
#include "daemon/process/caller.h"

namespace gpuadmit::daemon {

struct NamedProcess {
  Process process;
  os::Fd pidfd;  // missing if it could not be opened
};

class ProcessLookup {
 public:
  explicit ProcessLookup(Loop& loop) : loop_(loop) {}

  // `on_found` runs on the loop that was given to the constructor, unless the returned task, which
  // cancels the lookup, has run there first.
  Loop::Task find(Caller caller, std::uint32_t pid,
                  std::function<void(Result<NamedProcess>&)> on_found);

 private:
  Loop& loop_;
  Loop worker_;
  LoopThread thread_{worker_};
};

}  // namespace gpuadmit::daemon
