// How long a waiter holds others back, and whom it does not.
#include "tests/core/support.h"

namespace gpuadmit::core {
namespace {

class Holds : public LedgerFixture {
 protected:
  [[nodiscard]] WaiterState first_state() const {
    return ledger->state_of(ledger->queue().begin()->second);
  }
  // When the waiter that keeps out a newcomer steps aside, or nothing if none does.
  std::optional<Duration> kept_out_for(Bytes bytes) {
    const Answer& answer = ask(99, bytes, {.dry_run = true});
    return answer.refusal ? answer.refusal->waiter_ahead.value().steps_aside_in : std::nullopt;
  }
  void finish(const Answer& held) {
    release(held);
    sample();
  }
};

TEST_F(Holds, EndSoThatAServerFreezesNoHost) {
  for (int i = 0; i < 8; ++i) {
    add();
  }
  const Answer& server = ask(1, 8 * kGiB, {.devices = {"0"}});
  ask(5, kGiB, {.devices = {"0"}});
  const Answer& wide = wait(2, 70 * kGiB, {.gpu_count = 8, .label = "wide"});
  pass(10min);
  const Answer& refused = ask(3, 20 * kGiB);
  ASSERT_EQ(refused.reason(), RefusalReason::kQueuedAhead);
  const WaiterAhead& ahead = refused.refusal->waiter_ahead.value();
  EXPECT_EQ(ahead.waiter.name, "wide");
  ASSERT_EQ(ahead.blocking_grants.size(), 1U);
  EXPECT_EQ(ahead.blocking_grants[0].grant_id, format_grant_id(server.id()));
  EXPECT_EQ(refused.message(),
            "20.0 GiB would delay a request that waits ahead of it: wide (pid 2) wants 70.0 GiB on "
            "each of 8 GPUs, is blocked by grant 1-1 to unnamed (pid 1), and steps aside in 20m");

  const Answer& behind = wait(3, 20 * kGiB);
  pass(20min - 1ms);
  EXPECT_TRUE(behind.pending());
  pass(1ms);
  EXPECT_TRUE(behind.grant && wide.pending());
  EXPECT_EQ(first_state(), WaiterState::kSteppedAside);
}

TEST_F(Holds, NeverEndWhereTheConfigSaysForever) {
  start({.hold = kForever});
  add();
  ask(1, 8 * kGiB);
  wait(2, 70 * kGiB, {}, kForever);
  pass(24h * 3000);
  const Answer& refused = ask(3, 20 * kGiB);
  EXPECT_EQ(refused.reason(), RefusalReason::kQueuedAhead);
  EXPECT_EQ(refused.refusal->waiter_ahead.value().steps_aside_in, std::nullopt);
}

TEST_F(Holds, ComeBackTwiceAsLongOnceOnlyLaterGrantsAreInTheWay) {
  add();
  const Answer* running = &ask(1, 30 * kGiB);
  const Answer& large = wait(2, 70 * kGiB, {}, kForever);
  std::uint32_t process = 10;
  for (const Duration length : {30min, 60min, 120min}) {
    EXPECT_EQ(kept_out_for(30 * kGiB), length);
    pass(length);
    const Answer& later = ask(++process, 30 * kGiB);
    ASSERT_TRUE(later.grant);
    finish(*std::exchange(running, &later));
  }
  // The grant that came while it stood aside does not count as a passer, so small jobs still pass.
  EXPECT_TRUE(ask(3, kGiB).grant);
  finish(*running);
  EXPECT_TRUE(large.grant);
}

TEST_F(Holds, ThatHaveEndedStillLetTheWaiterBeServedFirst) {
  add();
  const Answer& held = ask(1, 70 * kGiB);
  const Answer& first = wait(2, 70 * kGiB);
  pass(30min);
  const Answer& second = wait(3, 70 * kGiB);
  finish(held);
  EXPECT_TRUE(first.grant && second.pending());
}

TEST_F(Holds, KeepTheirStateThroughARestart) {
  add();
  ask(1, 30 * kGiB);
  wait(2, 70 * kGiB, {.request_id = "a"});
  pass(30min);
  restart();
  sample();
  set_health(Health::kHealthy);
  EXPECT_EQ(first_state(), WaiterState::kSteppedAside);
}

TEST_F(Holds, DoNotStopAHolderThatTheWaiterWaitsFor) {
  add();
  ask(1, 10 * kGiB);
  ask(5, kGiB);
  wait(2, 70 * kGiB);
  EXPECT_EQ(ask(5, 10 * kGiB).reason(), RefusalReason::kQueuedAhead);
  EXPECT_TRUE(ask(1, 10 * kGiB).grant);
  EXPECT_TRUE(ask(7, 10 * kGiB, {.ancestors = {pid(6), pid(1)}}).grant);
}

TEST_F(Holds, StopNeitherOfTwoHoldersWhenOneMustEnd) {
  add();
  ask(1, 10 * kGiB);
  ask(2, 11 * kGiB);
  wait(3, 60 * kGiB);
  EXPECT_TRUE(ask(1, 20 * kGiB, {.dry_run = true}).grant);
  EXPECT_TRUE(ask(2, 20 * kGiB, {.dry_run = true}).grant);
  EXPECT_EQ(ask(4, 20 * kGiB).reason(), RefusalReason::kQueuedAhead);
}

TEST_F(Holds, AreNoneWhileAWaiterWaitsForItsOwnHolder) {
  add();
  const Answer& first = ask(1, 40 * kGiB);
  const Answer& again = wait(1, 40 * kGiB, {.refuse_deadlock = true});
  EXPECT_EQ(first_state(), WaiterState::kWaitingForItself);
  const Answer& other = ask(2, 34 * kGiB);
  EXPECT_TRUE(other.grant);
  finish(first);
  EXPECT_TRUE(again.grant);
}

TEST_F(Holds, AreRefusedInsideARunThatBlocksThemUnlessTheyChoseToWait) {
  add();
  ask(1, 40 * kGiB, {.encloses_command = true});
  const Request inside{.ancestors = {pid(1)}, .refuse_deadlock = true};
  const Answer& refused = wait(2, 40 * kGiB, inside);
  EXPECT_EQ(refused.reason(), RefusalReason::kWouldDeadlock);
  EXPECT_FALSE(refused.refusal.value().waiting_can_help);
  EXPECT_TRUE(wait(3, 40 * kGiB, {.ancestors = {pid(1)}}).pending());

  // Here a stranger's exit would do as well, so it is no deadlock.
  sample({on_gpu(9, 20 * kGiB)});
  EXPECT_TRUE(wait(4, 30 * kGiB, inside).pending());
}

TEST_F(Holds, AreRefusedInsideARunThatUsesUpTheQuota) {
  start({.default_quota_bytes = 10 * kGiB});
  add();
  ask(1, 8 * kGiB, {.encloses_command = true});
  EXPECT_EQ(wait(2, 8 * kGiB, {.ancestors = {pid(1)}, .refuse_deadlock = true}).reason(),
            RefusalReason::kWouldDeadlock);
}

TEST_F(Holds, OfHoldersThatWaitForEachOtherAreShown) {
  add();
  const Answer& left = ask(1, 30 * kGiB);
  const Answer& right = ask(2, 30 * kGiB);
  ask(3, kGiB);
  wait(1, 30 * kGiB);
  EXPECT_TRUE(ledger->waiting_for_each_other().empty());
  wait(2, 30 * kGiB);
  EXPECT_EQ(ledger->waiting_for_each_other(), (std::vector{&current(left), &current(right)}));
}

TEST_F(Holds, OfABatchThatLeavesCostOnePass) {
  add();
  const Answer& held = ask(1, 70 * kGiB);
  const Answer& first = wait(2, 70 * kGiB);
  const Answer& second = wait(3, 70 * kGiB);
  ledger->end(held.id(), {});
  ledger->apply_sample("0", {ledger->begin_sample("0")});
  ledger->cancel(first.call_id);
  EXPECT_TRUE(second.pending());
  EXPECT_EQ(ask(4, 70 * kGiB).reason(), RefusalReason::kInsufficientMemory);
  EXPECT_TRUE(first.pending() && second.grant);
}

}  // namespace
}  // namespace gpuadmit::core
