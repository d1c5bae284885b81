// The pauses between failed starts, which are too long to wait out on a real clock.
#include <gtest/gtest.h>

#include "client/serve/policy/pool.h"

namespace gpuadmit::serve {
namespace {

using std::chrono::seconds;

class BackOff : public testing::Test, Pool::Host, PendingRequest {
 protected:
  BackOff() { pool_.configure({.models = {{.name = "a"}}}, now_); }

  // Each of these begins with a request, and returns the pause that a failure has announced.
  Duration fail_to_start() {
    start();
    Report report;
    report.mutable_failure()->set_message("it has exited");
    model().on_report(report, now_);
    model().on_keeper_exit(now_);
    return pause_;
  }
  Duration ask_after(Duration time) {
    now_ += time;
    pause_ = {};
    model().enqueue(*this, now_);
    return pause_;
  }
  void run_for(Duration time) {
    start();
    Report report;
    report.set_ready(true);
    model().on_report(report, now_);
    now_ += time;
    model().finish(now_);
    model().stop("it is recalled", now_);
    model().on_keeper_exit(now_);
  }

  Model& model() { return *pool_.find("a"); }

 private:
  struct SilentKeeper : Keeper {
    void order(const Order& /*order*/) override {}
    void stop() override {}
    [[nodiscard]] std::uint16_t port() const override { return 0; }
    std::string output() override { return ""; }
  };

  void start() {
    ask_after(pause_);
    ASSERT_EQ(model().state(), Model::State::kWaiting);
    Report report;
    report.set_granted("its memory");
    model().on_report(report, now_);
  }

  Result<std::unique_ptr<Keeper>> start_keeper(Model& /*model*/, const Start& /*start*/) override {
    return std::unique_ptr<Keeper>(std::make_unique<SilentKeeper>());
  }
  void set_alarm(Instant /*when*/) override {}
  void say(std::string /*line*/) override {}
  void admit() override {}
  void turn_away(const Problem& problem) override { pause_ = problem.retry_after; }

  Instant now_;
  Duration pause_{};
  Pool pool_{*this};
};

TEST_F(BackOff, DoublesUpToAMinuteAndOnlyItsEndIsWaitedOut) {
  for (const int expected : {0, 1, 2, 4, 8, 16, 32, 60, 60}) {
    EXPECT_EQ(fail_to_start(), seconds(expected));
  }
  EXPECT_EQ(ask_after(seconds(10)), seconds(50));
  EXPECT_EQ(ask_after(seconds(46)), seconds(0));
  EXPECT_EQ(model().queued(), 1U);
  EXPECT_EQ(model().state_name(), "failed");
}

TEST_F(BackOff, IsForgottenAfterAMinuteOfHealth) {
  fail_to_start();
  fail_to_start();
  run_for(seconds(59));
  EXPECT_EQ(fail_to_start(), seconds(2));
  run_for(seconds(60));
  EXPECT_EQ(fail_to_start(), seconds(0));
}

}  // namespace
}  // namespace gpuadmit::serve
