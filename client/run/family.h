// The command and its descendants, as the subreaper that outlives them all sees them.
#pragma once

#include <csignal>
#include <mutex>
#include <optional>
#include <stop_token>

#include "os/spawn.h"

namespace gpuadmit::cli {

// Its methods may be called from any thread.
class Family {
 public:
  // Makes this process a subreaper.
  Family();

  // Fails, with kCancelled, if a signal came first.
  Status start(const os::Command& command);
  // Reaps until the command has exited, and returns its status as from waitpid.
  int await_command();
  // Reaps those that have exited. With `wait`, until there is none. Returns whether any is left.
  static bool reap_descendants(bool wait);

  // To the command, and once that has gone, to what it left behind. Before the start, any signal
  // but those that a process ignores by default calls the start off.
  void signal(int number, bool has_reached_command);
  void terminate_all();
  // Calls the start off, unless it has happened.
  void call_off(int number);
  [[nodiscard]] std::stop_token called_off() const { return calling_off_.get_token(); }
  [[nodiscard]] int called_off_by();

 private:
  void signal_children(int number) const;

  std::mutex mutex_;
  std::stop_source calling_off_;
  int called_off_by_ = 0;
  bool started_ = false;
  std::optional<pid_t> command_;  // until it is reaped
};

}  // namespace gpuadmit::cli
