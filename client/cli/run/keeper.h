// The holder of a command's grant: it waits for the grant, starts the command, and releases the
// grant when the last descendant has gone.
#pragma once

#include <atomic>
#include <functional>

#include "client/cli/console.h"
#include "client/cli/run/launch.h"
#include "client/cli/run/limit_server.h"
#include "client/cli/run/process_tree.h"
#include "client/reachable.h"

namespace gpuadmit::cli {

class Keeper {
 public:
  Keeper(const Arguments& arguments, Console& console, ProcessTree& tree)
      : arguments_(arguments), console_(console), tree_(tree) {}

  // Prints what would be run, and returns the exit status.
  Result<int> dry_run();
  // `report` is given the status, as from waitpid, with which the wrapper is to exit. This returns
  // after that, when nothing of the command is left.
  void keep(const std::function<void(int)>& report);

 private:
  // Nothing where it is refused, which the user is then told.
  Result<std::optional<v1::Grant>> acquire(const Result<v1::GetStatusResponse>& status);
  Status check_setting_early(const std::vector<std::string>& allowed) const;
  Result<Launch> prepare(const v1::Grant& grant);
  Result<int> start(v1::Grant& grant);
  int fail_to_spawn(const Error& error);
  void report_limit(const std::string& grant_id);
  void watch_in_background(const v1::Grant& grant, const std::string& ready_url);
  void release(const v1::Grant& grant);

  const Arguments& arguments_;
  Console& console_;
  ProcessTree& tree_;
  Approach approach_;
  std::unique_ptr<LimitServer> limit_;
  std::mutex reporting_;
  std::optional<detail::Reachable> reachable_;
  std::stop_source finished_;
  std::atomic<bool> holds_gate_ = true;
};

}  // namespace gpuadmit::cli
