// The pauses between failed starts, which are too long to wait out on a real clock.
#include "tests/serve/pool_fixture.h"

namespace gpuadmit::serve {
namespace {

using std::chrono::seconds;

class FailedStarts : public PoolFixture {
 protected:
  // Each of these begins with a request, and returns the pause that a failure has announced.
  Duration fail_to_start() {
    start();
    Report report;
    report.mutable_failure()->set_message("it has exited");
    model().on_report(report, now_);
    advance(model());
    return seen_.retry_after;
  }
  Duration ask_after(Duration time) {
    now_ += time;
    seen_.retry_after = {};
    request(model());
    return seen_.retry_after;
  }

  void run_for(Duration time) {
    start();
    advance(model());
    now_ += time;
    model().finish(now_);
    model().stop("it is recalled", now_);
    advance(model());
  }

 private:
  void start() {
    ask_after(seen_.retry_after);
    ASSERT_EQ(model().state(), Model::State::kWaiting);
    advance(model());
  }
};

TEST_F(FailedStarts, ThePauseDoublesUpToAMinuteAndOnlyItsEndIsWaitedOut) {
  for (const int expected : {0, 1, 2, 4, 8, 16, 32, 60, 60}) {
    EXPECT_EQ(fail_to_start(), seconds(expected));
  }
  EXPECT_EQ(ask_after(seconds(10)), seconds(50));
  EXPECT_EQ(ask_after(seconds(46)), seconds(0));
  EXPECT_EQ(model().queued(), 1U);
  EXPECT_EQ(model().state_name(), "failed");
}

TEST_F(FailedStarts, AreForgottenAfterAMinuteOfHealth) {
  fail_to_start();
  fail_to_start();
  run_for(seconds(59));
  EXPECT_EQ(fail_to_start(), seconds(2));
  run_for(seconds(60));
  EXPECT_EQ(fail_to_start(), seconds(0));
}

}  // namespace
}  // namespace gpuadmit::serve
