// The queue, its passing rule, and the start gate.
#include "tests/core/support.h"

namespace gpuadmit::core {
namespace {

using Waiters = LedgerFixture;

TEST_F(Waiters, AreServedByPriorityAndThenArrival) {
  add();
  const Answer& held = ask(1, 70 * kGiB);
  const Answer& second = wait(2, 70 * kGiB);
  const Answer& third = wait(3, 70 * kGiB);
  const Answer& first = wait(4, 70 * kGiB, {.priority = 1});
  const Answer* last = &held;
  for (const Answer* next : {&first, &second, &third}) {
    ASSERT_TRUE(next->pending());
    release(*last);
    sample();
    ASSERT_TRUE(next->grant && next->abandon_if_unheard);
    last = next;
  }
}

TEST_F(Waiters, ArePassedOnlyByWhatCannotDelayThem) {
  add();
  const Answer& held = ask(1, 30 * kGiB);
  const Answer& large = wait(2, 70 * kGiB);
  EXPECT_TRUE(ask(3, 2 * kGiB).grant);
  EXPECT_EQ(ask(4, 10 * kGiB).reason(), RefusalReason::kQueuedAhead);
  EXPECT_EQ(ask(4, 1, {.max_bytes = 10 * kGiB}).bytes(), kH100Grantable - 74 * kGiB);
  EXPECT_EQ(ask(5, 1).reason(), RefusalReason::kQueuedAhead);
  release(held);
  sample();
  EXPECT_TRUE(large.grant);
}

TEST_F(Waiters, HoldARequestBackFromFarDownTheQueue) {
  add();
  ask(1, 40 * kGiB);
  for (std::uint32_t process = 100; process < 200; ++process) {
    wait(process, 40 * kGiB);
  }
  wait(2, 74 * kGiB);
  sample({on_gpu(1, kGiB)});
  EXPECT_EQ(ask(3, 8 * kGiB).refusal.value().waiter_ahead.value().waiter.pid, 2U);
  EXPECT_TRUE(ask(3, kGiB).grant);
}

TEST_F(Waiters, BoundTheGrowthOfGrantsThatPassedThemAndNoOthers) {
  add();
  const Answer& ahead = ask(1, 30 * kGiB);
  wait(2, 70 * kGiB);
  const Answer& passer = ask(3, 2 * kGiB);
  EXPECT_EQ(resize(passer, 10 * kGiB).reason(), RefusalReason::kQueuedAhead);
  EXPECT_TRUE(resize(passer, 5 * kGiB).grant);
  EXPECT_TRUE(resize(ahead, 60 * kGiB).grant);
}

TEST_F(Waiters, KeepAnAttemptAndTheirStreams) {
  add(h100(), {.max_active_attempts = 2, .stream_pool_size = 8});
  add();
  ask(1, 30 * kGiB, {.devices = {"1"}});
  wait(2, 70 * kGiB, {.gpu_count = 2, .streams = 6});
  EXPECT_EQ(ask(3, 1, {.devices = {"0"}, .streams = 3}).reason(), RefusalReason::kQueuedAhead);
  EXPECT_TRUE(ask(3, 1, {.devices = {"0"}}).grant);
  EXPECT_EQ(ask(4, 1, {.devices = {"0"}}).reason(), RefusalReason::kQueuedAhead);
}

TEST_F(Waiters, ThatWouldNotFitEvenAloneHoldNobodyBack) {
  add();
  sample({on_gpu(9, 20 * kGiB)});
  const Answer& large = wait(1, 70 * kGiB);
  EXPECT_TRUE(ask(2, 40 * kGiB).grant);
  EXPECT_TRUE(large.pending());
}

TEST_F(Waiters, HeldUpByTheirOwnQuotaHoldNobodyBack) {
  start({.quota_bytes = {{7, 70 * kGiB}}});
  add();
  ask(1, kGiB, {.owner = {7}});
  EXPECT_TRUE(wait(2, 70 * kGiB, {.owner = {7}}).pending());
  EXPECT_TRUE(ask(3, 40 * kGiB).grant);
}

TEST_F(Waiters, SendARangeToTheDeviceWhereItGetsMost) {
  add();
  add();
  ask(1, 10 * kGiB, {.devices = {"0"}});
  ask(2, 20 * kGiB, {.devices = {"1"}});
  wait(3, 70 * kGiB, {.devices = {"0"}});
  const Answer& range = ask(4, kGiB, {.max_bytes = 40 * kGiB});
  EXPECT_EQ(range.devices(), "1");
  EXPECT_EQ(range.bytes(), 40 * kGiB);
}

TEST_F(Waiters, ArePassedByAServerThatOnlyDeclaresWhatItUses) {
  add();
  ask(1, 20 * kGiB);
  sample({on_gpu(9, 40 * kGiB)});
  EXPECT_TRUE(wait(2, 30 * kGiB).pending());
  EXPECT_TRUE(ask(9, 40 * kGiB).grant);
}

TEST_F(Waiters, AreNotPassedByAnAdoptionThatBringsAnOverrunIntoThePartition) {
  add(h100(), {.ownership = {40 * kGiB}});
  ask(1, 10 * kGiB);
  sample({on_gpu(9, 20 * kGiB)});
  EXPECT_TRUE(wait(2, 30 * kGiB).pending());
  EXPECT_EQ(ask(9, kGiB).reason(), RefusalReason::kQueuedAhead);
}

TEST_F(Waiters, ForSeveralGpusHoldNothingAndDoNotDeadlock) {
  add();
  add();
  const Answer& left = ask(1, 70 * kGiB);
  const Answer& right = ask(2, 70 * kGiB);
  const Answer& first = wait(3, 70 * kGiB, {.gpu_count = 2});
  const Answer& second = wait(4, 70 * kGiB, {.gpu_count = 2});
  release(left);
  sample();
  EXPECT_EQ(status().granted_bytes, 0U);
  EXPECT_EQ(ask(5, 70 * kGiB).reason(), RefusalReason::kQueuedAhead);
  release(right);
  sample({}, "1");
  EXPECT_EQ(first.devices(), "0,1");
  EXPECT_TRUE(second.pending());
}

TEST_F(Waiters, ThatTimeOutCancelOrDieLetThoseBehindThrough) {
  add();
  ask(1, 30 * kGiB);
  const Answer& timed = ask(2, 70 * kGiB, {}, 1s);
  const Answer& cancelled = wait(3, 70 * kGiB);
  const Answer& dead = wait(4, 70 * kGiB);
  const Answer& withdrawn = wait(5, 70 * kGiB, {.request_id = "a"});
  const Answer& behind = wait(6, 10 * kGiB);
  pass(1s);
  EXPECT_EQ(timed.reason(), RefusalReason::kWaitElapsed);
  act()->cancel(cancelled.call_id);
  act()->process_exited(pid(4), now);
  EXPECT_EQ(dead.reason(), RefusalReason::kGrantEnded);
  EXPECT_TRUE(behind.pending());
  EXPECT_FALSE(act()->withdraw(0, "a"));
  EXPECT_TRUE(withdrawn.refusal && behind.grant && cancelled.pending());
  EXPECT_TRUE(ledger->queue().empty());
}

TEST_F(Waiters, OutlastAFault) {
  add();
  set_health(Health::kFaulted);
  const Answer& waiter = wait(1, kGiB);
  EXPECT_TRUE(waiter.pending());
  set_health(Health::kHealthy);
  EXPECT_TRUE(waiter.grant);
}

TEST_F(Waiters, OutlastAFullDiskAtTheCostOfOneWriteForEachPass) {
  add();
  set_health(Health::kDraining);
  const std::vector<const Answer*> all = {&wait(1, kGiB), &wait(2, kGiB), &wait(3, kGiB)};
  disk_is_full = true;
  set_health(Health::kHealthy);
  EXPECT_EQ(failed_writes, 1);
  disk_is_full = false;
  pass(kStoreRetry);
  EXPECT_TRUE(all[0]->grant && all[1]->grant && all[2]->grant);
}

TEST_F(Waiters, AreBoundedForAllAndForEachUser) {
  start({.waiters = 2, .waiters_per_user = 1});
  add();
  ask(1, 70 * kGiB);
  wait(2, 70 * kGiB);
  EXPECT_EQ(wait(3, 70 * kGiB).reason(), RefusalReason::kQueueFull);
  EXPECT_TRUE(wait(3, 70 * kGiB, {.owner = {7}}).pending());
  EXPECT_EQ(wait(4, 70 * kGiB, {.owner = {8}}).reason(), RefusalReason::kQueueFull);
}

TEST_F(Waiters, FillingTheQueueDoNotGetARequestRefusedForHeldBackBytes) {
  start({.waiters = 1});
  add();
  add();
  ask(1, 70 * kGiB, {.devices = {"1"}});
  wait(2, 70 * kGiB, {.devices = {"1"}});
  release(ask(3, 70 * kGiB));
  const Answer& next = wait(4, 70 * kGiB);
  sample();
  EXPECT_EQ(next.devices(), "0");
}

TEST_F(Waiters, ThatRepeatTheirRequestIdShareOnePlaceAndOneGrant) {
  add();
  const Answer& held = ask(1, 70 * kGiB);
  const Answer& first = wait(2, 70 * kGiB, {.request_id = "a"});
  wait(3, 70 * kGiB);
  const Answer& again = wait(2, 70 * kGiB, {.request_id = "a"});
  release(held);
  sample();
  EXPECT_EQ(first.id(), again.id());
  EXPECT_FALSE(first.abandon_if_unheard);
}

TEST_F(Waiters, ThatRetryAfterARestartKeepTheirOrder) {
  add();
  const Answer& held = ask(1, 70 * kGiB);
  wait(2, 70 * kGiB, {.request_id = "never retries"});
  wait(3, 70 * kGiB, {.request_id = "early"});
  const Answer& closed = wait(4, 70 * kGiB, {.request_id = "late"});
  ledger->close();
  EXPECT_EQ(closed.reason(), RefusalReason::kClosing);
  EXPECT_EQ(ask(5, 1).reason(), RefusalReason::kClosing);
  restart();
  release(held);
  sample();
  set_health(Health::kHealthy);
  const Answer& late = wait(4, 70 * kGiB, {.request_id = "late"});
  const Answer& early = wait(3, 70 * kGiB, {.request_id = "early"});
  EXPECT_TRUE(early.pending());
  pass(kRejoinGrace);
  EXPECT_TRUE(early.grant && late.pending());
  EXPECT_EQ(stored_waiters.size(), 1U);
}

class StartGate : public LedgerFixture {
 protected:
  Answer& gated(std::uint32_t process, const std::vector<DeviceId>& devices = {"0"}) {
    return ask(process, kGiB,
               {.devices = devices,
                .gpu_count = static_cast<std::uint32_t>(devices.size()),
                .gate_timeout = 1min});
  }
};

TEST_F(StartGate, MovesOnWhenTheStarterIsReadyEndsOrTimesOut) {
  add();
  const std::vector<const Answer*> all = {&gated(1), &gated(2), &gated(3), &gated(4)};
  EXPECT_EQ(ask(5, kGiB).grant.value().state, GrantState::kUngated);
  EXPECT_EQ(status().granted_bytes, 5 * kGiB);
  EXPECT_EQ(current(*all[1]).state, GrantState::kAtGate);
  act()->mark_ready(all[0]->id());
  EXPECT_EQ(current(*all[1]).state, GrantState::kStarting);
  pass(59s);
  release(*all[1]);
  pass(59s);
  EXPECT_EQ(current(*all[2]).state, GrantState::kStarting);
  EXPECT_EQ(current(*all[3]).state, GrantState::kAtGate);
  pass(1s);
  EXPECT_EQ(current(*all[2]).state, GrantState::kTimedOut);
  EXPECT_EQ(current(*all[3]).state, GrantState::kStarting);
}

TEST_F(StartGate, IsTakenOnAllDevicesAtOnceInGrantOrder) {
  add();
  add();
  add();
  const Answer& first = gated(1);
  const Answer& both = gated(2, {"0", "1"});
  const Answer& behind = gated(3, {"1"});
  EXPECT_EQ(current(gated(4, {"2"})).state, GrantState::kStarting);
  EXPECT_EQ(current(behind).state, GrantState::kAtGate);
  release(first);
  EXPECT_EQ(current(both).state, GrantState::kStarting);
  EXPECT_EQ(current(behind).state, GrantState::kAtGate);
}

TEST_F(StartGate, StaysWithItsOwnerThroughARestart) {
  add();
  const Answer& first = gated(1);
  const Answer& second = gated(2);
  pass(30s);
  restart();
  EXPECT_EQ(current(first).state, GrantState::kStarting);
  pass(30s);
  EXPECT_EQ(current(second).state, GrantState::kStarting);
}

}  // namespace
}  // namespace gpuadmit::core
