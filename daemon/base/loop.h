// Runs tasks one at a time, on Asio. Whatever only a loop's tasks touch needs no lock.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "os/files.h"

namespace gpuadmit::daemon {

using Instant = std::chrono::steady_clock::time_point;
inline Instant now() { return std::chrono::steady_clock::now(); }

class Loop {
 public:
  using Task = std::function<void()>;

  // Both are used only from the loop's tasks, or before it runs. Destroying one stops it, also
  // from inside its own task.
  class Watch {
   public:
    virtual ~Watch() = default;
  };
  class Timer {
   public:
    virtual ~Timer() = default;
    // The task runs once at the earliest of the times asked for since it last ran.
    virtual void wake_by(Instant when) = 0;
  };

  Loop();
  ~Loop();

  // Runs after each task, before the next.
  void after_each_task(Task epilogue);
  // In the epilogue: whether another task is sure to follow without a wait.
  [[nodiscard]] bool has_more_tasks() const;
  // From any thread. If the loop is idle the task runs at once on the caller's thread, because
  // waking another would take longer than most tasks do.
  void dispatch(Task task);
  // From any thread. The task runs later.
  void post(Task task);

  // The task runs whenever the descriptor is readable.
  std::unique_ptr<Watch> watch(os::Fd fd, Task task);
  std::unique_ptr<Timer> timer(Task task);
  void on_signals(const std::vector<int>& numbers, std::function<void(int)> handler);

  // Serves on this thread until stop().
  void run();
  void stop();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace gpuadmit::daemon
