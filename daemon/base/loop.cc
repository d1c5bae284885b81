#include "daemon/base/loop.h"

#include <atomic>
#include <mutex>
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

// So that a flood of events still lets batches end.
constexpr int kMostEventsPerBatch = 1024;
constexpr std::chrono::milliseconds kTakeoverDelay{10};

// It is also the source of a loop that has no other.
struct Loop::Impl : Source {
  bool take_event(bool wait) override { return (wait ? io.run_one() : io.poll_one()) > 0; }
  void wake() override {
    asio::post(io, [] {});
  }

  void post(Task task) {
    const std::scoped_lock lock(mutex);
    if (posted.empty() && source != nullptr && std::this_thread::get_id() != owner) {
      source->wake();
    }
    posted.push_back(std::move(task));
  }

  // A handler for Asio, which may call it on another thread.
  auto posting(Task task) {
    return [this, task = std::move(task)](error_code error) mutable {
      if (!error) {
        post(std::move(task));
      }
    };
  }

  bool is_idle() {
    const std::scoped_lock lock(mutex);
    return posted.empty();
  }

  void run_batch() {
    std::vector<Task> batch;
    {
      const std::scoped_lock lock(mutex);
      batch.swap(posted);
    }
    for (auto task = batch.begin(); task != batch.end() && !stopped; ++task) {
      std::exchange(*task, nullptr)();
    }
    if (epilogue && !batch.empty() && !stopped) {
      epilogue();
    }
  }

  void set_source(Source* next) {
    const std::scoped_lock lock(mutex);
    source = next;
    owner = std::this_thread::get_id();
  }

  void take_events(Source& events, bool may_wait) {
    int left = kMostEventsPerBatch;
    while (left-- > 0 && events.take_event(may_wait && is_idle())) {
    }
  }

  // Soon, and for as long as a batch is under way, Asio's thread takes the events instead.
  void schedule_takeover(Source& events) {
    if (takeover_is_scheduled.exchange(true)) {
      return;
    }
    const auto timer = std::make_shared<asio::steady_timer>(io, kTakeoverDelay);
    timer->async_wait([this, timer, &events](error_code /*error*/) {
      takeover_is_scheduled = false;
      if (const std::unique_lock lock(taking, std::try_to_lock); lock) {
        take_events(events, false);
        schedule_takeover(events);
      }
    });
  }

  void serve(Source& events) {
    set_source(&events);
    while (!stopped) {
      {
        const std::scoped_lock lock(taking);
        take_events(events, true);
      }
      if (&events != this) {
        schedule_takeover(events);
      }
      run_batch();
    }
    set_source(nullptr);
  }

  void await_signal() {
    signals->async_wait([this](error_code error, int number) {
      if (!error) {
        post([this, number] {
          on_signal(number);
          await_signal();
        });
      }
    });
  }

  asio::io_context io;
  asio::executor_work_guard<asio::io_context::executor_type> work{io.get_executor()};
  Task epilogue;
  std::optional<asio::signal_set> signals;
  std::function<void(int)> on_signal;
  std::atomic<bool> stopped{false};
  std::atomic<bool> takeover_is_scheduled{false};
  std::mutex taking;  // held by the thread that takes events

  std::mutex mutex;
  std::vector<Task> posted;
  Source* source = nullptr;  // while the loop runs
  std::thread::id owner;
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
                           loop_.posting([this, weak = std::weak_ptr(task_)] {
                             if (!weak.expired()) {
                               (*weak.lock())();
                             }
                             if (!weak.expired()) {
                               await_input();
                             }
                           }));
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
    timer_.async_wait(loop_.posting([this, weak = std::weak_ptr(task_), when] {
      if (const auto task = weak.lock(); task && due_ == when) {
        due_.reset();
        (*task)();
      }
    }));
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

void Loop::post(Task task) { impl_->post(std::move(task)); }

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

void Loop::run() noexcept { impl_->serve(*impl_); }

void Loop::run(Source& source) noexcept {
  const std::jthread waiter([this] { impl_->io.run(); });
  impl_->serve(source);
  impl_->io.stop();
}

void Loop::stop() {
  impl_->stopped = true;
  post([] {});
}

}  // namespace gpuadmit::daemon
