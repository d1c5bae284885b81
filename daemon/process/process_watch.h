// Tells when a process exits, through a pidfd for each.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "core/base/process.h"
#include "daemon/base/loop.h"

namespace gpuadmit::daemon {

class ProcessWatch {
 public:
  ProcessWatch(Loop& loop, std::function<void(core::ProcessId)> on_exit)
      : loop_(loop), on_exit_(std::move(on_exit)) {}

  // kNotFound if it has exited already.
  Status watch(core::ProcessId process);
  // Watches outlive their grants until this call, so that a busy worker pays for one pidfd only.
  void keep_only(const std::set<core::ProcessId>& wanted);

 private:
  Loop& loop_;
  std::function<void(core::ProcessId)> on_exit_;
  std::map<core::ProcessId, std::unique_ptr<Loop::Watch>> watches_;
};

}  // namespace gpuadmit::daemon
