// The holder of a command's grant: it waits for the grant, starts the command, and releases the
// grant when the last descendant has gone.
#pragma once

#include <atomic>
#include <functional>

#include "client/cli/console.h"
#include "client/cli/run/launch.h"
#include "client/cli/run/process_tree.h"
#include "client/reachable.h"

namespace gpuadmit::cli {

class Keeper {
 public:
  Keeper(const Arguments& arguments, const Engine* engine, Console& console, ProcessTree& tree)
      : arguments_(arguments), engine_(engine), console_(console), tree_(tree) {}

  // Prints what would be run, and returns the exit status.
  Result<int> dry_run();
  // `report` is given the status, as from waitpid, with which the wrapper is to exit. This returns
  // after that, when nothing of the command is left.
  void keep(const std::function<void(int)>& report);

 private:
  // Nothing where it is refused, which the user is then told.
  Result<std::optional<v1::Grant>> acquire();
  Status check_setting_early(const std::vector<std::string>& allowed) const;
  Result<Launch> prepare(const v1::Grant& grant);
  Result<int> start(v1::Grant& grant);
  void watch_in_background(const v1::Grant& grant, const std::string& ready_url);
  void release(const v1::Grant& grant);

  const Arguments& arguments_;
  const Engine* const engine_;
  Console& console_;
  ProcessTree& tree_;
  std::optional<detail::Reachable> reachable_;
  std::stop_source finished_;
  std::atomic<bool> holds_gate_ = true;
};

}  // namespace gpuadmit::cli
