#include "client/cli/run/process_tree.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/cli/signals.h"
#include "core/base/check.h"
#include "os/procfs.h"

namespace gpuadmit::cli {
namespace {

bool has_children() {
  siginfo_t about{};
  return waitid(P_ALL, 0, &about, WEXITED | WNOHANG | WNOWAIT) == 0;
}

}  // namespace

ProcessTree::ProcessTree(std::optional<pid_t> wrapper)
    : wrapper_(wrapper), terminal_(open("/dev/tty", O_RDONLY | O_NONBLOCK | O_CLOEXEC)) {
  prctl(PR_SET_CHILD_SUBREAPER, 1);
}

Status ProcessTree::start(const os::Command& command) {
  const std::scoped_lock lock(mutex_);
  if (cancelling_signal_ != 0) {
    return Error{ErrorCode::kCancelled};
  }
  GPUADMIT_ASSIGN(command_, os::spawn(command));
  started_ = true;
  return Done{};
}

bool ProcessTree::reap_one(bool wait) {
  siginfo_t about{};
  const int options = WEXITED | WSTOPPED | WCONTINUED | WNOWAIT | (wait ? 0 : WNOHANG);
  if (TEMP_FAILURE_RETRY(waitid(P_ALL, 0, &about, options)) != 0 || about.si_pid == 0) {
    return false;
  }
  // A child is reaped only under the lock, so that no signal goes to a pid that has been reused.
  const std::scoped_lock lock(mutex_);
  int status = 0;
  const pid_t pid = waitpid(about.si_pid, &status, WNOHANG | WUNTRACED | WCONTINUED);
  if (pid == command_) {
    mirror_in_wrapper(status);
  }
  if (pid <= 0 || WIFSTOPPED(status) || WIFCONTINUED(status)) {
    return true;
  }
  if (pid == command_) {
    command_.reset();
    command_status_ = status;
  }
  terminated_.erase(about.si_pid);
  if (terminating_ || killing_) {
    terminate_new_children();
  }
  return true;
}

// The calling shell waits for the wrapper, and takes its terminal back only when that stops.
void ProcessTree::mirror_in_wrapper(int status) {
  const bool was_stopped = std::exchange(stopped_, WIFSTOPPED(status));
  had_terminal_ =
      had_terminal_ || (stopped_ && tcgetpgrp(terminal_.get()) == getpgid(command_.value()));
  if ((stopped_ || was_stopped) && getppid() == wrapper_) {
    kill(*wrapper_, stopped_ ? WSTOPSIG(status) : SIGCONT);
  }
}

// The shell's `fg` reaches only our process group, which an interactive command has left.
void ProcessTree::resume() {
  const std::scoped_lock lock(mutex_);
  if (const pid_t group = stopped_ ? getpgid(command_.value()) : -1; group > 0) {
    if (had_terminal_ && tcgetpgrp(terminal_.get()) == getpgrp()) {
      tcsetpgrp(terminal_.get(), group);
    }
    kill(group == getpgrp() ? command_.value() : -group, SIGCONT);
  }
}

int ProcessTree::await_command() {
  while (command_) {
    invariant(reap_one(true), "the command is a child");
  }
  return command_status_;
}

bool ProcessTree::reap_descendants(bool wait) {
  while (reap_one(wait)) {
  }
  return has_children();
}

// The kernel is asked whether each pid is a child, since /proc may be another namespace's.
std::vector<pid_t> ProcessTree::children() const {
  std::vector<pid_t> found;
  if (command_) {
    found.push_back(*command_);
  }
  for (const std::uint32_t pid : os::all_pids()) {
    if (siginfo_t about{}; static_cast<pid_t>(pid) != command_ &&
                           waitid(P_PID, pid, &about, WEXITED | WNOHANG | WNOWAIT) == 0) {
      found.push_back(static_cast<pid_t>(pid));
    }
  }
  return found;
}

void ProcessTree::signal(int number, bool reached_group) {
  const std::scoped_lock lock(mutex_);
  for (const pid_t pid : command_ ? std::vector{*command_} : children()) {
    if (!reached_group || getpgid(pid) != getpgrp()) {
      kill(pid, number);
    }
  }
}

// A shell dies of SIGTERM without passing it on, and its children then become ours.
void ProcessTree::terminate_new_children() {
  for (const pid_t pid : has_children() ? children() : std::vector<pid_t>()) {
    if (killing_) {
      kill(pid, SIGKILL);
    } else {
      terminate_once(pid);
    }
  }
}

// A stopped process acts on SIGTERM only once it is continued.
void ProcessTree::terminate_once(pid_t pid) {
  if (terminated_.insert(pid).second) {
    kill(pid, SIGTERM);
    kill(pid, SIGCONT);
  }
}

void ProcessTree::terminate_all() {
  const std::scoped_lock lock(mutex_);
  terminating_ = true;
  terminate_new_children();
}

// All are listed before any is signalled, so that what a handler starts, such as the writer of a
// checkpoint, is left alone. Parents come first, so that none starts anew what has been stopped.
void ProcessTree::terminate_descendants() {
  const std::scoped_lock lock(mutex_);
  terminating_ = was_recalled_ = true;
  terminated_.clear();
  // Where /proc is another namespace's, its pids are not ours, and only the children are reached.
  std::vector<std::uint32_t> all;
  if (os::read_link("/proc/self") == cat(getpid())) {
    all = os::descendants_of(static_cast<std::uint32_t>(getpid()));
  }
  for (const std::uint32_t pid : all) {
    terminate_once(static_cast<pid_t>(pid));
  }
  if (all.empty()) {
    terminate_new_children();
  }
}

void ProcessTree::stop_terminating() {
  const std::scoped_lock lock(mutex_);
  terminating_ = false;
}

// The children of each that dies become ours, and are killed when it is reaped.
void ProcessTree::kill_all() {
  const std::scoped_lock lock(mutex_);
  killing_ = true;
  terminate_new_children();
}

bool ProcessTree::prepare_restart() {
  const std::scoped_lock lock(mutex_);
  started_ = terminating_ = killing_ = was_recalled_ = false;
  // An interactive command that was killed has not given the terminal back.
  if (const pid_t group = tcgetpgrp(terminal_.get());
      group > 0 && kill(-group, 0) != 0 && errno == ESRCH) {
    const sigset_t blocked = block_signals({SIGTTOU});
    tcsetpgrp(terminal_.get(), getpgrp());
    pthread_sigmask(SIG_UNBLOCK, &blocked, nullptr);
  }
  terminated_.clear();
  return !was_told_to_end_;
}

void ProcessTree::cancel_start(int number) {
  {
    const std::scoped_lock lock(mutex_);
    // A command that runs on may take an interrupt or a hang-up for something else.
    const bool interrupts = number == SIGINT || number == SIGHUP || number == SIGQUIT;
    was_told_to_end_ =
        was_told_to_end_ || number == SIGTERM || number == SIGKILL || (interrupts && was_recalled_);
    if (started_ || cancelling_signal_ != 0) {
      return;
    }
    cancelling_signal_ = number;
  }
  cancellation_.request_stop();
}

int ProcessTree::cancelling_signal() {
  const std::scoped_lock lock(mutex_);
  return cancelling_signal_;
}

}  // namespace gpuadmit::cli
