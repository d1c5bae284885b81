// Obeys the recalls of a command's grant: SIGTERM at once, and SIGKILL at the deadline.
#pragma once

#include <chrono>
#include <thread>

#include "client/cli/run/process_tree.h"
#include "gpuadmit/v1/types.pb.h"

namespace gpuadmit::cli {

class Eviction {
 public:
  explicit Eviction(ProcessTree& tree) : tree_(tree) {}

  // From one thread, with each state of the grant.
  void update(const v1::Grant& grant);
  // Call it when the command has exited. A SIGTERM cannot be taken back, so a command that exits
  // within its grace counts as stopped even if the recall has ended meanwhile.
  bool has_stopped_command();
  // Nothing is signalled after this.
  void finish();

 private:
  using Clock = std::chrono::steady_clock;

  void kill_if_due();

  ProcessTree& tree_;
  std::mutex mutex_;
  Clock::time_point deadline_;
  bool is_recalled_ = false;
  bool has_stopped_ = false;
  bool has_killed_ = false;
  bool finished_ = false;
  std::jthread sweeper_;
  std::jthread timer_;
};

}  // namespace gpuadmit::cli
