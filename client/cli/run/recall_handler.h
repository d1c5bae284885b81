// Obeys the recalls of a command's grant: SIGTERM at once, and SIGKILL at the deadline.
#pragma once

#include <chrono>
#include <thread>

#include "client/cli/run/process_tree.h"
#include "gpuadmit/v1/types.pb.h"

namespace gpuadmit::cli {

// Its methods may be called from any thread.
class RecallHandler {
 public:
  explicit RecallHandler(ProcessTree& tree) : tree_(tree) {}

  // With each state of the grant.
  void update(const v1::Grant& grant);
  // Call it when the command has exited. A SIGTERM cannot be taken back, and no exit status tells
  // finished work from a checkpoint. So the command counts as stopped even if the recall has ended.
  bool has_stopped_command();
  // Nothing is signalled after this.
  void finish();

 private:
  using Clock = std::chrono::steady_clock;

  // Returns the timer that it replaces, which must be joined without the mutex.
  [[nodiscard]] std::jthread kill_in(Duration time);

  ProcessTree& tree_;
  std::mutex mutex_;
  Duration grace_{};
  std::optional<Clock::time_point> deadline_;  // of the last recall
  bool is_recalled_ = false;
  bool has_stopped_ = false;
  bool finished_ = false;
  std::jthread timer_;
};

}  // namespace gpuadmit::cli
