#include "tests/daemon/support.h"

namespace gpuadmit::daemon {

struct StoreTest : testing::Test {
  using enum store::Urgency;
  static store::Row start(std::uint64_t generation) {
    return store::row_of(store::DaemonState{generation});
  }
  [[nodiscard]] std::uint64_t stored_start() const {
    return folder.stored().daemon.backend_generation;
  }
  void damage(const std::string& name) const {
    must(os::write_durably(cat(folder.path, "/", name), "[damaged"));
  }
  void start_afresh() {
    must(store::Store::start_afresh(folder.path));
    must(store::Store::open(folder.path, state));
  }

  Folder folder;
  store::State state;
  std::unique_ptr<store::Store> store = must(store::Store::open(folder.path, state));
};

TEST_F(StoreTest, OnlyOneDaemonHasTheDirectory) {
  EXPECT_EQ(store::Store::open(folder.path, state).error().code, ErrorCode::kFailedPrecondition);
}

TEST_F(StoreTest, TheLastRowWithAKeyIsStoredAtTheCommit) {
  store->put(start(1), kLater);
  EXPECT_FALSE(store->commit_is_due());
  store->put(start(2));
  EXPECT_TRUE(store->commit_is_due());
  EXPECT_EQ(stored_start(), 0U);
  must(store->commit());
  EXPECT_EQ(stored_start(), 2U);
}

TEST_F(StoreTest, AFailedCommitKeepsWhatWaitedAndDropsTheExtra) {
  store->put(start(1), kDurable);
  {
    const FailingDisk disk;
    EXPECT_FALSE(store->commit({start(2)}));
  }
  EXPECT_TRUE(store->has_durable_rows());
  EXPECT_NE(store->problem(), "");
  must(store->commit());
  EXPECT_EQ(stored_start(), 1U);
  EXPECT_EQ(store->problem(), "");
}

TEST_F(StoreTest, MostOfTheLogIsCopiedBeforeACheckpointHoldsUpCommits) {
  const std::string value(100 * kKiB, 'x');
  const auto commit = [&](std::int64_t key) {
    must(store->commit({{store::Table::kEvents, key, value}}));
    store->checkpoint_if_due([] { FAIL() << "no checkpoint is due yet"; });
  };
  for (std::int64_t key = 1; key <= 72; ++key) {
    commit(key);
  }
  const auto deadline = now() + std::chrono::seconds(30);
  while (std::filesystem::file_size(folder.path + "/state.db") < 6 * kMiB) {
    ASSERT_LT(now(), deadline);
    std::this_thread::yield();
  }
  commit(73);
  EXPECT_EQ(folder.stored().last_event, 73);
}

TEST_F(StoreTest, CheckpointsKeepTheLogBounded) {
  int checkpoints = 0;
  for (int i = 0; i < 40; ++i) {
    must(store->commit({{store::Table::kEvents, 1, std::string(kMiB, static_cast<char>(i))}}));
    store->checkpoint_if_due([&] { ++checkpoints; });
  }
  must(store->commit({start(1)}));
  EXPECT_GE(checkpoints, 3);
  EXPECT_LT(std::filesystem::file_size(folder.path + "/state.db-wal"), 12 * kMiB);
}

TEST_F(StoreTest, AnEventThatCannotBeParsedIsAnErrorAndNotAGap) {
  must(store->commit({{store::Table::kEvents, 1, "\xff"}}));
  v1::ListEventsResponse page;
  const Status read = must(store::History::open(folder.path)).events({}, "", page);
  ASSERT_FALSE(read);
  EXPECT_EQ(read.error().code, ErrorCode::kInternal);
}

TEST_F(StoreTest, StartingAfreshTakesTheGenerationsFromTheDatabase) {
  must(store->commit(
      {start(7), store::row_of(store::DeviceState{.id = "GPU-aa",
                                                  .record = std::make_shared<core::Record>(),
                                                  .health = {.generation = 3}})}));
  store.reset();
  damage("generations");
  start_afresh();
  EXPECT_EQ(state.daemon.backend_generation, 7U);
  EXPECT_EQ(state.generations, (store::Generations{7, {{"GPU-aa", 3}}}));
}

TEST_F(StoreTest, ALostGenerationIsNeverUsedAgain) {
  must(store->commit({start(7)}));
  store.reset();
  std::uint64_t last = 7;
  for (int round = 0; round < 2; ++round) {
    damage("generations");
    damage("state.db");
    start_afresh();
    EXPECT_GT(state.daemon.backend_generation, last + 100);
    last = state.daemon.backend_generation;
  }
}

}  // namespace gpuadmit::daemon
