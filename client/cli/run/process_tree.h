// Starts, signals and reaps the command and its descendants, as their subreaper.
#pragma once

#include <csignal>
#include <mutex>
#include <optional>
#include <set>
#include <stop_token>

#include "os/spawn.h"

namespace gpuadmit::cli {

// One thread starts and reaps. The other methods may be called from any.
class ProcessTree {
 public:
  // Makes this process a subreaper. `wrapper`, its parent, is stopped while the command is.
  explicit ProcessTree(std::optional<pid_t> wrapper = std::nullopt);

  // Fails, with kCancelled, if a signal came first.
  Status start(const os::Command& command);
  // Reaps until the command has exited, and returns its status as from waitpid.
  int await_command();
  // Reaps those that have exited. With `wait`, until there is none. Returns whether any is left.
  bool reap_descendants(bool wait);

  // To the command, and once that has gone, to what it left behind. With `reached_group`, only to
  // those that have left our process group.
  void signal(int number, bool reached_group);
  // Continues a command that is stopped, since the wrapper has been continued.
  void resume();
  // SIGTERM for the command, and for each process that it leaves behind.
  void terminate_all();
  // The same, and at once for every descendant: a shell with a trap would not pass it on.
  void terminate_descendants();
  void stop_terminating();
  void kill_all();
  // Prevents the start because of that signal. Once the command has started, one that asks it to
  // end prevents a restart.
  void cancel_start(int number);
  // Call it when no descendant is left. Returns whether start() may be called again.
  bool prepare_restart();
  [[nodiscard]] std::stop_token start_cancelled() const { return cancellation_.get_token(); }
  [[nodiscard]] int cancelling_signal();

 private:
  // Returns whether there was one that had exited, stopped or continued.
  bool reap_one(bool wait);
  void mirror_in_wrapper(int status);
  [[nodiscard]] std::vector<pid_t> children() const;
  void terminate_new_children();
  void terminate_once(pid_t pid);

  const std::optional<pid_t> wrapper_;
  const os::Fd terminal_;
  std::mutex mutex_;
  std::stop_source cancellation_;
  int cancelling_signal_ = 0;
  bool started_ = false;
  std::optional<pid_t> command_;  // until it is reaped
  int command_status_ = 0;
  bool stopped_ = false;
  bool had_terminal_ = false;     // at one of its stops
  bool terminating_ = false;      // each process that becomes our child gets SIGTERM
  bool killing_ = false;          // or SIGKILL
  bool was_recalled_ = false;     // since its last start
  bool was_told_to_end_ = false;  // by a signal to `run`, so it is not restarted
  std::set<pid_t> terminated_;    // have had their SIGTERM
};

}  // namespace gpuadmit::cli
