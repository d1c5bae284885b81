#include "client/run/family.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/check.h"
#include "os/procfs.h"

namespace gpuadmit::cli {

Family::Family() { prctl(PR_SET_CHILD_SUBREAPER, 1); }

Status Family::start(const os::Command& command) {
  const std::scoped_lock lock(mutex_);
  if (called_off_by_ != 0) {
    return Error{ErrorCode::kCancelled};
  }
  GPUADMIT_ASSIGN(command_, os::spawn(command));
  started_ = true;
  return Done{};
}

int Family::await_command() {
  while (true) {
    // Reaped only under the lock, so that no signal goes to a pid that has been reused.
    siginfo_t about{};
    invariant(TEMP_FAILURE_RETRY(waitid(P_ALL, 0, &about, WEXITED | WNOWAIT)) == 0,
              "the command is a child");
    const std::scoped_lock lock(mutex_);
    int status = 0;
    if (waitpid(about.si_pid, &status, 0) == command_) {
      command_.reset();
      return status;
    }
  }
}

bool Family::reap_descendants(bool wait) {
  long reaped = 0;
  while ((reaped = TEMP_FAILURE_RETRY(waitpid(-1, nullptr, wait ? 0 : WNOHANG))) > 0) {
  }
  return reaped == 0;
}

// The kernel is asked whether each pid is a child, since /proc may be another namespace's.
void Family::signal_children(int number) const {
  if (command_) {
    kill(*command_, number);
  }
  for (const std::uint32_t pid : os::all_pids()) {
    if (siginfo_t about{}; static_cast<pid_t>(pid) != command_ &&
                           waitid(P_PID, pid, &about, WEXITED | WNOHANG | WNOWAIT) == 0 &&
                           about.si_pid == 0) {
      kill(static_cast<pid_t>(pid), number);
    }
  }
}

void Family::signal(int number, bool has_reached_command) {
  if (number != SIGWINCH) {
    call_off(number);
  }
  const std::scoped_lock lock(mutex_);
  if (!started_ || has_reached_command) {
    return;
  }
  if (command_) {
    kill(*command_, number);
  } else {
    signal_children(number);
  }
}

void Family::terminate_all() {
  const std::scoped_lock lock(mutex_);
  signal_children(SIGTERM);
}

void Family::call_off(int number) {
  {
    const std::scoped_lock lock(mutex_);
    if (started_ || called_off_by_ != 0) {
      return;
    }
    called_off_by_ = number;
  }
  calling_off_.request_stop();
}

int Family::called_off_by() {
  const std::scoped_lock lock(mutex_);
  return called_off_by_;
}

}  // namespace gpuadmit::cli
