// The loop, the log and the relay: what every call passes through on its way to the state.
#include <fcntl.h>
#include <grpcpp/alarm.h>
#include <gtest/gtest.h>
#include <sys/un.h>

#include <condition_variable>
#include <csignal>
#include <future>
#include <queue>

#include "daemon/base/log.h"
#include "daemon/rpc/socket_relay.h"
#include "daemon/rpc/transport.h"
#include "os/unix_socket.h"

namespace gpuadmit::daemon {
namespace {

constexpr auto kLogged = "error: aborting after an internal error: two holders of one byte";

[[noreturn]] void break_invariant() { throw std::logic_error("two holders of one byte"); }

class AbortDeathTest : public testing::Test {
  void SetUp() override { GTEST_FLAG_SET(death_test_style, "threadsafe"); }
};

TEST_F(AbortDeathTest, AnExceptionInATaskIsLoggedAndAborts) {
  const auto run = [] {
    start_log(LogLevel::kInfo);
    Loop loop;
    loop.post(break_invariant);
    loop.run();
  };
  EXPECT_EXIT(run(), testing::KilledBySignal(SIGABRT), kLogged);
}

TEST_F(AbortDeathTest, AnExceptionOnGrpcsQueueIsLoggedAndAborts) {
  const auto run = [] {
    start_log(LogLevel::kInfo);
    grpc::CompletionQueue queue;
    grpc::Alarm alarm(&queue, std::chrono::system_clock::now(),
                      new Completion([](bool /*ok*/) { break_invariant(); }));
    Completion::run_all(queue);
  };
  EXPECT_EXIT(run(), testing::KilledBySignal(SIGABRT), kLogged);
}

TEST_F(AbortDeathTest, ALogThatNobodyReadsBlocksNeitherALibraryNorTheAbort) {
  const auto run = [] {
    alarm(60);
    const auto unread = os::socket_pair();
    dup2((*unread)[0].get(), STDERR_FILENO);
    start_log(LogLevel::kDebug);
    for (int line = 0; line < 20'000; ++line) {
      std::fprintf(stderr, "%200d\n", line);
    }
    Loop loop;
    loop.post(break_invariant);
    loop.run();
  };
  EXPECT_EXIT(run(), testing::KilledBySignal(SIGABRT), "");
}

TEST(Loop, RunsTasksFromOtherThreadsOnItsOwn) {
  Loop loop;
  std::vector<std::thread::id> ran_on;
  const std::jthread poster([&] {
    for (int task = 0; task < 1000; ++task) {
      loop.post([&] { ran_on.push_back(std::this_thread::get_id()); });
    }
    loop.post([&] { loop.stop(); });
  });
  loop.run();
  EXPECT_EQ(ran_on, std::vector(1000, std::this_thread::get_id()));
}

TEST(Loop, EndsABatchOnceAfterTheTasksThatWereReady) {
  Loop loop;
  std::string order;
  loop.after_each_batch([&] {
    order += '|';
    loop.post([&] { order.size() < 4 ? void(order += 'c') : loop.stop(); });
  });
  loop.post([&] { order += 'a'; });
  loop.post([&] { order += 'b'; });
  loop.run();
  EXPECT_EQ(order, "ab|c|");
}

// Events that the test raises, each of which runs a handler.
class Events : public Loop::Source {
 public:
  void raise(Loop::Task handler) {
    const std::scoped_lock lock(mutex_);
    handlers_.push(std::move(handler));
    ready_.notify_one();
  }
  void wake() override {
    raise([] {});
  }
  bool take_event(bool wait) override {
    std::unique_lock lock(mutex_);
    ready_.wait(lock, [&] { return !wait || !handlers_.empty(); });
    if (handlers_.empty()) {
      return false;
    }
    const Loop::Task handler = std::move(handlers_.front());
    handlers_.pop();
    lock.unlock();
    handler();
    return true;
  }

 private:
  std::mutex mutex_;
  std::condition_variable ready_;
  std::queue<Loop::Task> handlers_;
};

TEST(Loop, RunsTimersOnItsOwnThreadWhileItWaitsForASource) {
  Loop loop;
  Events events;
  std::thread::id ran_on;
  const auto timer = loop.timer([&] {
    ran_on = std::this_thread::get_id();
    loop.stop();
  });
  timer->wake_by(now() + std::chrono::milliseconds(30));
  loop.run(events);
  EXPECT_EQ(ran_on, std::this_thread::get_id());
}

TEST(Loop, TakesEventsDuringASlowTaskButLeavesTheirTasksForLater) {
  Loop loop;
  Events events;
  std::string order;
  std::array<std::promise<void>, 3> taken;
  loop.post([&] {
    for (std::promise<void>& one : taken) {
      events.raise([&] {
        loop.post([&] { order += 'b'; });
        one.set_value();
      });
      EXPECT_EQ(one.get_future().wait_for(std::chrono::seconds(30)), std::future_status::ready);
    }
    order += 'a';
    loop.post([&] { loop.stop(); });
  });
  loop.run(events);
  EXPECT_EQ(order, "abbb");
}

class RelayTest : public testing::Test {
 protected:
  RelayTest() { fcntl(server_.get(), F_SETFL, 0); }

  static std::string read_to_end(const os::Fd& socket) {
    std::string all;
    std::array<char, 4096> part{};
    for (ssize_t size = 0; (size = read(socket.get(), part.data(), part.size())) > 0;) {
      all.append(part.data(), static_cast<std::size_t>(size));
    }
    return all;
  }

  const std::string name_ = "relay-test-" + std::to_string(getpid());
  std::array<os::Fd, 2> pair_ = *os::socket_pair();
  os::Fd& client_ = pair_[0];
  os::Fd& server_ = pair_[1];
  Loop loop_;
  std::unique_ptr<Loop::Watch> relay_ = insert_relay(loop_, server_, name_, 100);
  LoopThread thread_{loop_};
};

TEST_F(RelayTest, GivesThePeerItsName) {
  sockaddr_un address{};
  socklen_t length = sizeof(address);
  ASSERT_EQ(getpeername(server_.get(), reinterpret_cast<sockaddr*>(&address), &length), 0);
  EXPECT_EQ(std::string(address.sun_path, length - sizeof(sa_family_t)), '\0' + name_);
}

TEST_F(RelayTest, CarriesMoreThanTheSocketsHoldBothWaysAndThenTheEnd) {
  std::string text;
  for (int number = 0; number < 500'000; ++number) {
    text += std::to_string(number);
  }
  for (const auto& [from, to] : {std::pair(&client_, &server_), std::pair(&server_, &client_)}) {
    auto received = std::async(std::launch::async, read_to_end, std::cref(*to));
    EXPECT_TRUE(os::write_all(from->get(), text));
    shutdown(from->get(), SHUT_WR);
    EXPECT_TRUE(received.get() == text);
  }
}

TEST_F(RelayTest, CutsBothSidesWhenItIsDestroyed) {
  loop_.post([this] { relay_.reset(); });
  EXPECT_EQ(read_to_end(client_), "");
  EXPECT_EQ(read_to_end(server_), "");
}

}  // namespace
}  // namespace gpuadmit::daemon
