#include "daemon/base/loop.h"

#include <utility>  // Boost 1.74 uses std::exchange without it

// clang-format off
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
// clang-format on

namespace gpuadmit::daemon {

namespace asio = boost::asio;
using boost::system::error_code;

struct Loop::Impl {
  // The epilogue queues up behind all that is ready now, and that makes a batch.
  void perform(const Task& task) {
    task();
    if (epilogue && !std::exchange(epilogue_is_queued, true)) {
      asio::post(io, [this] {
        epilogue_is_queued = false;
        if (epilogue) {
          epilogue();
        }
      });
    }
  }

  void await_signal() {
    signals->async_wait([this](error_code error, int number) {
      if (!error) {
        perform([&] { on_signal(number); });
        await_signal();
      }
    });
  }

  asio::io_context io;
  Task epilogue;
  bool epilogue_is_queued = false;
  std::optional<asio::signal_set> signals;
  std::function<void(int)> on_signal;
};

// Reader and Alarm share their task with the handler that runs it, because the task may destroy
// them. A handler that Asio had already queued then finds the task gone.
class Loop::Reader : public Watch {
 public:
  Reader(Impl& loop, os::Fd fd, Task task)
      : loop_(loop),
        descriptor_(loop.io, fd.release()),
        task_(std::make_shared<Task>(std::move(task))) {
    await_input();
  }

 private:
  void await_input() {
    descriptor_.async_wait(asio::posix::descriptor_base::wait_read,
                           [this, weak = std::weak_ptr(task_)](error_code error) {
                             if (!error && !weak.expired()) {
                               loop_.perform(*weak.lock());
                               if (!weak.expired()) {
                                 await_input();
                               }
                             }
                           });
  }

  Impl& loop_;
  asio::posix::stream_descriptor descriptor_;
  std::shared_ptr<Task> task_;
};

class Loop::Alarm : public Timer {
 public:
  Alarm(Impl& loop, Task task)
      : loop_(loop), timer_(loop.io), task_(std::make_shared<Task>(std::move(task))) {}

  void wake_by(Instant when) override {
    if (due_ && *due_ <= when) {
      return;
    }
    due_ = when;
    timer_.expires_at(when);
    timer_.async_wait([this, weak = std::weak_ptr(task_), when](error_code error) {
      if (const auto task = weak.lock(); task && !error && due_ == when) {
        due_.reset();
        loop_.perform(*task);
      }
    });
  }

 private:
  Impl& loop_;
  asio::steady_timer timer_;
  std::shared_ptr<Task> task_;
  std::optional<Instant> due_;
};

Loop::Loop() : impl_(std::make_unique<Impl>()) {}
Loop::~Loop() = default;

void Loop::after_each_batch(Task epilogue) { impl_->epilogue = std::move(epilogue); }

void Loop::post(Task task) {
  asio::post(impl_->io, [&loop = *impl_, task = std::move(task)] { loop.perform(task); });
}

std::unique_ptr<Loop::Watch> Loop::watch(os::Fd fd, Task task) {
  return std::make_unique<Reader>(*impl_, std::move(fd), std::move(task));
}

std::unique_ptr<Loop::Timer> Loop::timer(Task task) {
  return std::make_unique<Alarm>(*impl_, std::move(task));
}

void Loop::on_signals(const std::vector<int>& numbers, std::function<void(int)> handler) {
  impl_->on_signal = std::move(handler);
  impl_->signals.emplace(impl_->io);
  for (const int number : numbers) {
    impl_->signals->add(number);
  }
  impl_->await_signal();
}

asio::io_context& Loop::io() { return impl_->io; }

void Loop::run() noexcept {
  const auto work = asio::make_work_guard(impl_->io);
  impl_->io.run();
}

void Loop::stop() { impl_->io.stop(); }

}  // namespace gpuadmit::daemon
