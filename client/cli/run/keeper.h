// The holder of a command's grant: it waits for the grant, starts the command, and releases the
// grant when the last descendant has gone. After a recall it may do so again.
#pragma once

#include <functional>

#include "client/cli/console.h"
#include "client/cli/run/launcher.h"
#include "client/cli/run/monitor.h"
#include "client/cli/run/recall_handler.h"
#include "client/cli/run/service_notifier.h"

namespace gpuadmit::cli {

class Keeper {
 public:
  using Report = std::function<void(int)>;

  Keeper(const Arguments& arguments, Console& console, ProcessTree& tree, ServiceNotifier notifier)
      : arguments_(arguments), console_(console), tree_(tree), notifier_(std::move(notifier)) {}

  // Prints what would be run, and returns the exit status.
  Result<int> dry_run();
  // `report` is given the status, as from waitpid, with which the wrapper is to exit. This returns
  // after that, when nothing of the command is left.
  void keep(const Report& report);

 private:
  Result<int> check_command();
  // Nothing where it is refused, which the user is then told.
  Result<std::optional<v1::Grant>> acquire();
  void tell_of_end(const std::string& grant_id, const Result<v1::Grant>& last);
  Result<int> start();
  int fail_to_spawn(const Error& error);
  void stop_monitor();
  void release(bool may_linger);
  bool requeue();
  void give_up(const Result<int>& outcome, const Report& report);
  void finish(int status, const Report& report);

  const Arguments& arguments_;
  Console& console_;
  ProcessTree& tree_;
  const ServiceNotifier notifier_;
  Launcher launcher_{arguments_, console_, tree_.start_cancelled()};
  std::string grant_id_;
  std::uint64_t starts_ = 0;
  bool has_failed_ = false;
  std::optional<RecallHandler> recall_handler_;
  std::optional<Monitor> monitor_;  // its threads use the recall handler
};

}  // namespace gpuadmit::cli
