// Runs tasks one at a time, all on the thread that calls run(). Whatever only a loop's tasks touch
// needs no lock.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "os/files.h"

namespace boost::asio {
class io_context;
}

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

  // A library's events, such as gRPC's, which the loop's thread can wait for and take itself.
  class Source {
   public:
    virtual ~Source() = default;
    // Handles one event, and says whether there was one. The handler may post tasks.
    virtual bool take_event(bool wait) = 0;
    // From any thread. It causes an event.
    virtual void wake() = 0;
  };

  Loop();
  ~Loop();

  // Runs after each batch: the tasks that were ready together.
  void after_each_batch(Task epilogue);
  // From any thread. The task runs later, after those that were posted before it.
  void post(Task task);

  // The task runs whenever the descriptor is readable.
  std::unique_ptr<Watch> watch(os::Fd fd, Task task);
  std::unique_ptr<Timer> timer(Task task);
  void on_signals(const std::vector<int>& numbers, std::function<void(int)> handler);
  // For Asio's other operations. Without a source, their handlers run on the loop's thread.
  boost::asio::io_context& io();

  // Serves on this thread until stop(). An exception that escapes a task ends the program.
  void run() noexcept;
  // The same, waiting for the source. A second thread then waits for the timers and descriptors,
  // and takes the source's events while a batch is slow. Two events are never handled at once.
  void run(Source& source) noexcept;
  void stop();

 private:
  struct Impl;
  class Reader;
  class Alarm;
  std::unique_ptr<Impl> impl_;
};

// Runs a loop on a thread of its own. Declare it after all that the loop's tasks use.
class LoopThread {
 public:
  explicit LoopThread(Loop& loop) : loop_(loop), thread_([&loop] { loop.run(); }) {}
  ~LoopThread() { loop_.stop(); }

 private:
  Loop& loop_;
  std::jthread thread_;
};

}  // namespace gpuadmit::daemon
