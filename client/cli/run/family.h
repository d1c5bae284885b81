// The command and its descendants, as the subreaper that outlives them all sees them.
#pragma once

#include <csignal>
#include <mutex>
#include <optional>
#include <set>
#include <stop_token>

#include "os/spawn.h"

namespace gpuadmit::cli {

// One thread starts and reaps. The other methods may be called from any.
class Family {
 public:
  // Makes this process a subreaper.
  Family();

  // Fails, with kCancelled, if a signal came first.
  Status start(const os::Command& command);
  // Reaps until the command has exited, and returns its status as from waitpid.
  int await_command();
  // Reaps those that have exited. With `wait`, until there is none. Returns whether any is left.
  bool reap_descendants(bool wait);

  // To the command, and once that has gone, to what it left behind. With `reached_group`, only to
  // those that have left our process group.
  void signal(int number, bool reached_group);
  // SIGTERM for the command, and for each process that it leaves behind.
  void terminate_all();
  // Calls the start off, unless it has happened.
  void call_off(int number);
  [[nodiscard]] std::stop_token called_off() const { return calling_off_.get_token(); }
  [[nodiscard]] int called_off_by();

 private:
  // Returns whether there was one that had exited.
  bool reap_one(bool wait);
  [[nodiscard]] std::vector<pid_t> children() const;
  void terminate_new_children();

  std::mutex mutex_;
  std::stop_source calling_off_;
  int called_off_by_ = 0;
  bool started_ = false;
  std::optional<pid_t> command_;  // until it is reaped
  int command_status_ = 0;
  bool terminating_ = false;
  std::set<pid_t> terminated_;
};

}  // namespace gpuadmit::cli
