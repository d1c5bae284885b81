// When an engine stops: orders of events that are hard to bring about with real processes.
#include <random>

#include "core/base/text.h"
#include "tests/serve/pool_fixture.h"

namespace gpuadmit::serve {
namespace {

using Models = PoolFixture;
using State = Model::State;

ModelSettings sized(std::string name, Bytes bytes) {
  ModelSettings settings{.name = std::move(name)};
  settings.start.set_bytes(bytes);
  return settings;
}

TEST_F(Models, NoRecallCutsARequestInFlightInAnyOrderOfEvents) {
  ModelSettings sleeper = sized("a", 8 * kGiB);
  sleeper.start.set_sleep_path("/sleep");
  configure({sleeper, sized("b", 8 * kGiB)});
  std::mt19937 random(1);
  int recalls_in_flight = 0;
  for (int step = 0; step < 50'000; ++step) {
    const bool is_a = random() % 2 == 0;
    Model& one = model(is_a ? "a" : "b");
    const auto event = random() % 10;
    Report report;
    if (event == 0) {
      request(one);
    } else if (event < 3 && one.in_flight() > 0) {
      one.finish(now_);
    } else if (event == 3 && one.keeper() != nullptr) {
      Report::Recall& recall = *report.mutable_recall();
      recall.set_keep_bytes(random() % 2 * kGiB);
      recall.set_deadline_in_ms(random() % 30'000);
      recall.set_waiter(is_a ? "b" : "a");
      recall.set_is_own_user(random() % 2 == 0);
      recall.set_is_final(random() % 20 == 0);
      recalls_in_flight += one.in_flight() > 0 ? 1 : 0;
      one.on_report(report, now_);
    } else if (event == 4 && one.keeper() != nullptr) {
      report.set_recall_withdrawn(true);
      one.on_report(report, now_);
    } else if (event < 8) {
      now_ += Duration(random() % 2 == 0 ? random() % 50 : random() % 40'000);
      pool_.update(now_);
    } else {
      advance(one);
    }
    ASSERT_EQ(seen_.requests_cut, 0) << "at step " << step;
  }
  EXPECT_GT(recalls_in_flight, 100);
  EXPECT_GT(seen_.stops, 100);
  EXPECT_GT(seen_.sleeps, 100);
}

TEST_F(Models, OneGoesOnServingIfASecondReloadUndoesTheFirst) {
  configure({sized("a", kGiB)});
  load(model());
  for (const ModelSettings& mistake : {sized("a", 2 * kGiB), sized("b", kGiB)}) {
    configure({mistake});
    configure({sized("a", kGiB)});
    request(model());
    EXPECT_EQ(model().queued(), 0U);
  }
  while (model().in_flight() > 0) {
    model().finish(now_);
  }
  EXPECT_EQ(model().state(), State::kReady);
}

TEST_F(Models, ARequestWhoseBodyEndsAfterTheSignalToStopGoesToTheRunningEngine) {
  load(model());
  pool_.close(now_);
  request(model());
  ASSERT_EQ(model().in_flight(), 2U);
  model().finish(now_);
  model().finish(now_);
  advance(model());
  EXPECT_TRUE(pool_.has_closed());
  EXPECT_EQ(seen_.starts, 1);
}

TEST_F(Models, ThoseThatHaveLeftTheFileAreForgottenOnceTheyHaveStopped) {
  Model& removed = model();
  load(removed);
  for (int version = 0; version < 100; ++version) {
    configure({sized(cat("version-", version), kGiB)});
  }
  EXPECT_EQ(pool_.count(State::kStopped), 1U);
  ASSERT_EQ(pool_.count(State::kReady), 1U);
  removed.finish(now_);
  advance(removed);
  configure({sized("last", kGiB)});
  EXPECT_EQ(pool_.count(State::kStopped), 1U);
}

}  // namespace
}  // namespace gpuadmit::serve
