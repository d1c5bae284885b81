#include "daemon/base/loop.h"

#include <atomic>
#include <utility>  // Boost 1.74 uses std::exchange without it

// clang-format off
#include <boost/asio/dispatch.hpp>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/strand.hpp>
// clang-format on

namespace gpuadmit::daemon {
namespace {

namespace asio = boost::asio;
using boost::system::error_code;

// An Asio executor that dispatches on whichever thread calls it, and posts to the loop's own.
struct InPlace {
  asio::io_context* io = nullptr;

  [[nodiscard]] asio::execution_context& context() const noexcept { return *io; }
  void on_work_started() const noexcept {}
  void on_work_finished() const noexcept {}
  template <class Function, class Allocator>
  void dispatch(Function function, const Allocator& /*unused*/) const {
    function();
  }
  template <class Function, class Allocator>
  void post(Function function, const Allocator& /*unused*/) const {
    asio::post(*io, std::move(function));
  }
  template <class Function, class Allocator>
  void defer(Function function, const Allocator& allocator) const {
    post(std::move(function), allocator);
  }
  friend bool operator==(const InPlace&, const InPlace&) noexcept = default;
};

// A handle's state outlives it for as long as Asio has an operation on it.
struct Reader : std::enable_shared_from_this<Reader> {
  Reader(Loop& owner, asio::io_context& io, os::Fd fd, Loop::Task on_readable)
      : loop(owner), descriptor(io, fd.release()), task(std::move(on_readable)) {}

  void arm() {
    descriptor.async_wait(asio::posix::descriptor_base::wait_read,
                          [self = shared_from_this()](error_code error) {
                            if (!error) {
                              self->loop.dispatch([self] { self->fire(); });
                            }
                          });
  }
  void fire() {
    if (descriptor.is_open()) {
      task();
    }
    if (descriptor.is_open()) {
      arm();
    }
  }

  Loop& loop;
  asio::posix::stream_descriptor descriptor;
  Loop::Task task;
};

struct ReaderHandle : Loop::Watch {
  ~ReaderHandle() override {
    error_code ignored;
    reader->descriptor.close(ignored);
  }
  std::shared_ptr<Reader> reader;
};

class Alarm : public Loop::Timer {
 public:
  Alarm(Loop& loop, asio::io_context& io, Loop::Task task)
      : loop_(loop), timer_(io), state_(std::make_shared<State>(State{std::move(task)})) {}

  void wake_by(Instant when) override {
    if (state_->due && *state_->due <= when) {
      return;
    }
    state_->due = when;
    timer_.expires_at(when);
    timer_.async_wait([&loop = loop_, weak = std::weak_ptr(state_), when](error_code error) {
      if (error) {
        return;
      }
      loop.dispatch([weak, when] {
        if (const auto state = weak.lock(); state && state->due == when) {
          state->due.reset();
          state->task();
        }
      });
    });
  }

 private:
  struct State {
    Loop::Task task;
    std::optional<Instant> due;
  };

  Loop& loop_;
  asio::steady_timer timer_;
  std::shared_ptr<State> state_;
};

}  // namespace

struct Loop::Impl {
  auto with_epilogue(Task task) {
    ++unfinished;
    return [this, task = std::move(task)] {
      task();
      --unfinished;
      if (epilogue) {
        epilogue();
      }
    };
  }

  void await_signal(Loop& loop) {
    signals->async_wait([this, &loop](error_code error, int number) {
      if (!error) {
        loop.dispatch([this, number] { on_signal(number); });
        await_signal(loop);
      }
    });
  }

  asio::io_context io;
  asio::strand<InPlace> strand{InPlace{&io}};
  std::atomic<int> unfinished{0};
  Task epilogue;
  std::optional<asio::signal_set> signals;
  std::function<void(int)> on_signal;
};

Loop::Loop() : impl_(std::make_unique<Impl>()) {}
Loop::~Loop() = default;

void Loop::after_each_task(Task epilogue) { impl_->epilogue = std::move(epilogue); }

bool Loop::has_more_tasks() const { return impl_->unfinished > 0; }

void Loop::dispatch(Task task) {
  if (impl_->strand.running_in_this_thread()) {
    post(std::move(task));
  } else {
    asio::dispatch(impl_->strand, impl_->with_epilogue(std::move(task)));
  }
}

void Loop::post(Task task) { asio::post(impl_->strand, impl_->with_epilogue(std::move(task))); }

std::unique_ptr<Loop::Watch> Loop::watch(os::Fd fd, Task task) {
  auto handle = std::make_unique<ReaderHandle>();
  handle->reader = std::make_shared<Reader>(*this, impl_->io, std::move(fd), std::move(task));
  handle->reader->arm();
  return handle;
}

std::unique_ptr<Loop::Timer> Loop::timer(Task task) {
  return std::make_unique<Alarm>(*this, impl_->io, std::move(task));
}

void Loop::on_signals(const std::vector<int>& numbers, std::function<void(int)> handler) {
  impl_->on_signal = std::move(handler);
  impl_->signals.emplace(impl_->io);
  for (const int number : numbers) {
    impl_->signals->add(number);
  }
  impl_->await_signal(*this);
}

void Loop::run() {
  const auto work = asio::make_work_guard(impl_->io);
  impl_->io.run();
}

void Loop::stop() { impl_->io.stop(); }

}  // namespace gpuadmit::daemon
