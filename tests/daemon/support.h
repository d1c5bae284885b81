// What the daemon's unit tests share: a state directory, a disk that fails, and a call without
// gRPC.
#pragma once

#include <gtest/gtest.h>
#include <sys/resource.h>

#include <algorithm>
#include <filesystem>
#include <semaphore>
#include <thread>

#include "core/base/text.h"
#include "core/ledger.h"
#include "daemon/coordinator/call.h"
#include "daemon/settings/settings.h"
#include "daemon/sim/description.h"
#include "daemon/sim/environment.h"
#include "daemon/store/history.h"
#include "daemon/store/store.h"

namespace gpuadmit::daemon {

template <class T>
T must(Result<T> result) {
  if (!result) {
    throw std::runtime_error(result.error().message);
  }
  return *std::move(result);
}

inline Settings settings_of(std::string_view text) { return must(parse_settings("/c.toml", text)); }

class Folder {
 public:
  Folder() { EXPECT_NE(mkdtemp(path.data()), nullptr); }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() { std::filesystem::remove_all(path); }

  // Makes a simulated machine here, and returns the environment in which a probe finds it.
  [[nodiscard]] auto simulate(const std::string& machine) const {
    must(sim::Machine::create(path + "/sim", *must(sim::load_description(machine))));
    return sim::environment(path + "/sim");
  }
  // What a daemon that started now would find.
  [[nodiscard]] store::State stored() const {
    auto database =
        must(store::Database::open(store::database_path(path), store::Database::Mode::kReadOnly));
    return must(store::read_state(database));
  }
  [[nodiscard]] std::ptrdiff_t count_events(v1::Event::Kind kind) const {
    v1::ListEventsResponse page;
    must(must(store::History::open(path)).events({}, "", page));
    return std::ranges::count(page.events(), kind, &v1::Event::kind);
  }

  std::string path = std::filesystem::temp_directory_path() / "gpuadmit-XXXXXX";
};

// While it lives, every write to a file fails.
class FailingDisk {
 public:
  FailingDisk() {
    getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit none{0, before_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &none);
  }
  FailingDisk(const FailingDisk&) = delete;
  FailingDisk& operator=(const FailingDisk&) = delete;
  ~FailingDisk() { setrlimit(RLIMIT_FSIZE, &before_); }

 private:
  rlimit before_{};
};

struct NullListener : core::LedgerListener {
  Status store(const core::Grant& /*grant*/, bool /*is_new*/) override { return Done{}; }
  void changed(const core::Grant& /*grant*/, core::Change /*change*/) override {}
  void forgotten(core::GrantId /*id*/) override {}
  void queued(const core::Waiter& /*waiter*/) override {}
  void dequeued(const core::Waiter& /*waiter*/) override {}
  void noticed(const core::Device& /*device*/, const Use& /*use*/) override {}
  void wants_sample(const core::Device& /*device*/) override {}
  [[nodiscard]] bool can_store() const override { return true; }
  void granted(core::CallId /*id*/, const core::Grant& /*grant*/, bool /*abandon*/) override {}
  void refused(core::CallId /*id*/, const core::Request& /*request*/,
               const core::DetailedRefusal& /*refusal*/) override {}
};

struct FakeCall : Call {
  explicit FakeCall(Caller caller = {.owner = {1000, "alice"}})
      : Call(std::make_shared<const Caller>(std::move(caller))) {}
  [[nodiscard]] bool cancelled() const override { return is_cancelled; }
  void finish(const Status& status) override { endings.push_back(status); }

  bool is_cancelled = false;
  std::vector<Status> endings;
};

// A loop that takes turns with the test: it stands still except inside run_until().
class TestLoop : public Loop {
 public:
  TestLoop() { poll_->wake_by(now()); }
  TestLoop(const TestLoop&) = delete;
  TestLoop& operator=(const TestLoop&) = delete;
  ~TestLoop() {
    after_each_batch(nullptr);
    stop();
    loops_turn_.release();
  }

  // Fails the test unless `is_done` comes true within half a minute.
  void run_until(const std::function<bool()>& is_done) {
    const Instant deadline = now() + std::chrono::seconds(30);
    do {
      ASSERT_LT(now(), deadline) << "the condition never held";
      loops_turn_.release();
      tests_turn_.acquire();
    } while (!is_done());
  }

 private:
  std::binary_semaphore loops_turn_{0};
  std::binary_semaphore tests_turn_{0};
  std::unique_ptr<Timer> poll_ = timer([this] {
    tests_turn_.release();
    loops_turn_.acquire();
    poll_->wake_by(now() + Duration(2));
  });
  std::jthread thread_{[this] {
    loops_turn_.acquire();
    run();
  }};
};

}  // namespace gpuadmit::daemon
