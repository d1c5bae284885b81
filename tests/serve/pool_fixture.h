// A pool of models whose keepers and clock a test moves by hand.
#pragma once

#include <gtest/gtest.h>

#include "client/serve/policy/pool.h"

namespace gpuadmit::serve {

class PoolFixture : public testing::Test, Pool::Host, PendingRequest {
 protected:
  struct Seen {
    int starts = 0;
    int stops = 0;
    int sleeps = 0;
    int requests_cut = 0;  // by a stop or a sleep
    Duration retry_after{};
  };

  PoolFixture() { configure({{.name = "a"}}); }

  void configure(std::vector<ModelSettings> models) {
    pool_.configure({.models = std::move(models)}, now_);
  }
  Model& model(std::string_view name = "a") { return *pool_.find(name); }
  void request(Model& one) { one.enqueue(*this, now_); }

  // Its keeper does the next thing that the model waits for, if there is one.
  void advance(Model& one) {
    Report report;
    switch (one.state()) {
      case Model::State::kWaiting:
      case Model::State::kWaitingToWake:
        report.set_granted("its memory");
        break;
      case Model::State::kStarting:
      case Model::State::kWaking:
        report.set_ready(true);
        break;
      case Model::State::kFallingAsleep:
        report.set_asleep(kGiB);
        break;
      case Model::State::kStopping:
        return one.on_keeper_exit(now_);
      default:
        return;
    }
    one.on_report(report, now_);
  }

  // From stopped to ready, with one request in flight.
  void load(Model& one) {
    request(one);
    advance(one);
    advance(one);
    ASSERT_EQ(one.in_flight(), 1U);
  }

  Instant now_;
  Seen seen_;
  Pool pool_{*this};

 private:
  class CountingKeeper : public Keeper {
   public:
    CountingKeeper(Seen& seen, const Model& model) : seen_(seen), model_(model) {}

    void order(const Order& order) override {
      if (order.kind_case() == Order::kSleep) {
        count(seen_.sleeps);
      }
    }
    void stop() override { count(seen_.stops); }
    [[nodiscard]] std::uint16_t port() const override { return 0; }
    std::string output() override { return ""; }

   private:
    void count(int& times) {
      ++times;
      seen_.requests_cut += static_cast<int>(model_.in_flight());
    }

    Seen& seen_;
    const Model& model_;
  };

  Result<std::unique_ptr<Keeper>> start_keeper(Model& one, const Start& /*start*/) override {
    ++seen_.starts;
    return std::unique_ptr<Keeper>(std::make_unique<CountingKeeper>(seen_, one));
  }
  void set_alarm(Instant /*when*/) override {}
  void say(std::string /*line*/) override {}
  void admit() override {}
  void turn_away(const Problem& problem) override { seen_.retry_after = problem.retry_after; }
};

}  // namespace gpuadmit::serve
