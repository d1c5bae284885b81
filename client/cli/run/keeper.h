// The holder of a command's grant: it waits for the grant, starts the command, and releases the
// grant when the last descendant has gone. After a recall it may do so again.
#pragma once

#include <functional>

#include "client/cli/commands.h"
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

  // `report` is given the status, as from waitpid, with which the wrapper is to exit. This returns
  // after that, when nothing of the command is left.
  void keep(const Report& report);

 private:
  // The command's status as from waitpid, or nothing where a recall has stopped it for good.
  Result<std::optional<int>> run_command();
  Status check_command();
  Result<v1::Grant> acquire();
  Status start(const v1::Grant& grant);
  Status make_monitor(const v1::Grant& grant);
  void tell_of_end(const std::string& grant_id, const Result<v1::Grant>& last);
  // Returns whether the command is to wait for a new grant.
  bool requeue();
  void give_up(const Error& error, const Report& report);
  void finish(int status, const Report& report);
  void stop_monitor();
  void release(bool may_linger, bool has_failed = false);

  const Arguments& arguments_;
  Console& console_;
  ProcessTree& tree_;
  const ServiceNotifier notifier_;
  Launcher launcher_{arguments_, console_, tree_.start_cancelled()};
  std::string grant_id_;
  std::uint64_t starts_ = 0;
  int failure_status_ = kRunFailed;  // to exit with, if a step before the start fails
  std::optional<RecallHandler> recall_handler_;
  std::optional<Monitor> monitor_;  // its threads use the recall handler
};

}  // namespace gpuadmit::cli
