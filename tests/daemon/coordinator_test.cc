// Batches of calls. Those made between two runs of the loop are in one batch.
#include "daemon/coordinator/coordinator.h"

#include "tests/daemon/support.h"

namespace gpuadmit::daemon {

struct CoordinatorTest : testing::Test {
  template <class In, class Out>
  struct Exchange : FakeCall {
    In in;
    Out out;
  };

  CoordinatorTest() {
    bool ready = false;
    loop.post(
        [&] { coordinator.start(stored, [&](const Status& status) { ready = status.ok(); }); });
    loop.run_until([&] { return ready; });
  }
  ~CoordinatorTest() override {
    bool stopped = false;
    loop.post([&] {
      coordinator.close();
      coordinator.stop([&] { stopped = true; });
    });
    loop.run_until([&] { return stopped; });
  }

  template <class In, class Out>
  auto call(Status (Admission::*handler)(const In&, Out&, const CallPtr&), const In& in) {
    auto exchange = std::make_shared<Exchange<In, Out>>();
    exchange->in = in;
    coordinator.serve(exchange, [=, this](const CallPtr& same) {
      return (coordinator.admission().*handler)(exchange->in, exchange->out, same);
    });
    return exchange;
  }
  auto acquire(Bytes bytes, const std::string& request_id = "", std::int32_t priority = 0,
               std::uint64_t wait_ms = 0) {
    v1::AcquireRequest in;
    in.set_wait_ms(wait_ms);
    in.set_bytes(bytes);
    in.set_lease_only(true);
    in.set_ttl_ms(3'600'000);
    in.set_request_id(request_id);
    in.set_priority(priority);
    return call(&Admission::acquire, in);
  }
  template <class Pointer>
  auto answer(const Pointer& exchange) {
    loop.run_until([&] { return !exchange->endings.empty(); });
    return exchange->out;
  }

  Folder folder;
  TestLoop loop;
  store::State stored;
  std::unique_ptr<store::Store> store = must(store::Store::open(folder.path, stored));
  Coordinator coordinator{loop, settings_of("[daemon]\nsample_interval = '1h'"),
                          folder.simulate("h100"), *store, stored};
};

TEST_F(CoordinatorTest, TheGrantsOfOneBatchShareACommit) {
  const auto log_bytes = [&] { return std::filesystem::file_size(folder.path + "/state.db-wal"); };
  const auto before = log_bytes();
  const auto first = acquire(kMiB);
  for (int i = 1; i < 24; ++i) {
    acquire(kMiB);
  }
  EXPECT_TRUE(answer(first).has_grant());
  EXPECT_EQ(folder.stored().grants.size(), 24U);
  // Each commit writes at least a page of grants and a page of events.
  EXPECT_LT(log_bytes() - before, 2 * kKiB * 24);
}

TEST_F(CoordinatorTest, ABatchThatCannotBeStoredIsRefusedAndUndone) {
  v1::ResizeRequest growth;
  growth.set_grant_id(answer(acquire(kGiB, "held")).grant().id());
  growth.set_bytes(2 * kGiB);
  {
    const FailingDisk disk;
    const auto first = acquire(kGiB, "job");
    const auto repeat = acquire(kGiB, "job");
    const auto resize = call(&Admission::resize, growth);
    EXPECT_EQ(answer(first).refusal().reason(), v1::Refusal::DEVICE_UNAVAILABLE);
    EXPECT_EQ(answer(first).refusal().devices_size(), 1);
    EXPECT_EQ(answer(repeat).refusal().reason(), v1::Refusal::DEVICE_UNAVAILABLE);
    EXPECT_EQ(answer(resize).refusal().reason(), v1::Refusal::DEVICE_UNAVAILABLE);
    EXPECT_EQ(answer(acquire(kGiB)).refusal().reason(), v1::Refusal::DEVICE_UNAVAILABLE);
  }
  EXPECT_EQ(answer(acquire(3 * kGiB, "job")).grant().bytes(), 3 * kGiB);
  const auto grants = folder.stored().grants;
  ASSERT_EQ(grants.size(), 2U);
  EXPECT_EQ(grants[0].bytes, kGiB);
  EXPECT_EQ(folder.count_events(v1::Event::GRANTED), 2);
  EXPECT_EQ(folder.count_events(v1::Event::RESIZED) + folder.count_events(v1::Event::ENDED), 0);
}

TEST_F(CoordinatorTest, AWaiterWhoseGrantCannotBeStoredKeepsItsPlace) {
  loop.post(
      [this] { coordinator.swap_settings(settings_of("[access]\ndefault_quota = '50GiB'")); });
  answer(acquire(30 * kGiB));
  const auto first = acquire(40 * kGiB, "first", 0, 3'600'000);
  const auto second = acquire(40 * kGiB, "second", 0, 3'600'000);
  answer(acquire(1));
  {
    // A higher quota lets the first one in, and its grant is the first write to fail.
    const FailingDisk disk;
    loop.post([this] { coordinator.swap_settings(settings_of("")); });
    loop.run_until([&] { return !store->problem().empty(); });
    EXPECT_TRUE(first->endings.empty());
  }
  EXPECT_EQ(answer(first).grant().devices_size(), 1);
  EXPECT_TRUE(second->endings.empty());
}

TEST_F(CoordinatorTest, TheNextCallIsJudgedBySwappedSettings) {
  const auto denied = acquire(kGiB, "", 5);
  answer(denied);
  EXPECT_EQ(denied->endings.at(0).error().code, ErrorCode::kPermissionDenied);
  loop.post([this] { coordinator.swap_settings(settings_of("[access]\npriority_ceiling = 5")); });
  EXPECT_EQ(answer(acquire(kGiB, "", 5)).grant().priority(), 5);
}

}  // namespace gpuadmit::daemon
