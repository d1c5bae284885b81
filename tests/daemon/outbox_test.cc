#include "daemon/coordinator/outbox.h"

#include "tests/daemon/support.h"

namespace gpuadmit::daemon {

struct OutboxTest : testing::Test {
  using enum Outbox::When;
  Outbox outbox;
  std::shared_ptr<FakeCall> call = std::make_shared<FakeCall>();
  Instant far = now() + std::chrono::hours(1);
};

TEST_F(OutboxTest, ASuccessWaitsForTheCommitAndAnErrorDoesNot) {
  const auto failing = std::make_shared<FakeCall>();
  outbox.handle(call, [](const CallPtr&) { return Done{}; });
  outbox.handle(failing, [](const CallPtr&) { return Error{}; });
  outbox.flush(kBeforeCommit);
  EXPECT_EQ(std::pair(call->endings.size(), failing->endings.size()), std::pair(0UL, 1UL));
  outbox.flush(kAfterCommit);
  EXPECT_EQ(std::pair(call->endings.size(), failing->endings.size()), std::pair(1UL, 1UL));
}

TEST_F(OutboxTest, OnlyTheFirstAnswerCounts) {
  outbox.send(call, Done{});
  outbox.send(call, Error{ErrorCode::kCancelled}, kBeforeCommit);
  outbox.flush(kAfterCommit);
  ASSERT_EQ(call->endings.size(), 1U);
  EXPECT_TRUE(call->endings[0]);
}

TEST_F(OutboxTest, APostponedCallWaitsForItsCondition) {
  bool due = false;
  outbox.postpone(
      call, kAfterCommit, far, [&] { return due; }, [] { return Done{}; });
  EXPECT_EQ(outbox.flush(kAfterCommit), far);
  due = true;
  EXPECT_EQ(outbox.flush(kBeforeCommit), std::nullopt);
  EXPECT_TRUE(call->endings.empty());
  EXPECT_EQ(outbox.flush(kAfterCommit), std::nullopt);
  EXPECT_EQ(call->endings.size(), 1U);
}

TEST_F(OutboxTest, APostponedCallIsAnsweredAtItsDeadline) {
  outbox.postpone(
      call, kBeforeCommit, now(), [] { return false; }, [] { return Done{}; });
  outbox.flush(kBeforeCommit);
  EXPECT_EQ(call->endings.size(), 1U);
}

TEST_F(OutboxTest, ACancelledCallIsForgotten) {
  outbox.postpone(
      call, kAfterCommit, far, [] { return true; }, [] { return Done{}; });
  call->on_cancel();
  outbox.flush(kAfterCommit);
  EXPECT_TRUE(call->endings.empty());
}

}  // namespace gpuadmit::daemon
