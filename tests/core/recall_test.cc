// Who is recalled for whom, and what is kept for the waiter meanwhile.
#include "tests/core/support.h"

namespace gpuadmit::core {
namespace {

const Request kBatch{.priority = -1, .preemptible = true};

class Recalls : public LedgerFixture {
 protected:
  void idle(const Answer& held, Idle offer = {}) { act()->set_idle(held.id(), offer); }
  void busy(const Answer& held) { act()->set_idle(held.id(), std::nullopt); }
  // What it is asked to keep.
  [[nodiscard]] std::optional<Bytes> asked_of(const Answer& held) const {
    const std::optional<Recall>& recall = current(held).recall;
    return recall ? std::optional(recall->keep_bytes) : std::nullopt;
  }
  [[nodiscard]] std::vector<std::uint32_t> recalled_pids() const {
    std::vector<std::uint32_t> pids;
    for (const auto& [id, grant] : ledger->grants()) {
      if (grant.recall) {
        pids.push_back(grant.request.process.value().pid);
      }
    }
    return pids;
  }
  Answer& requeue(const Answer& held) {
    Request again = current(held).request;
    again.requeues = format_grant_id(held.id());
    return wait(again.process.value().pid, again.min_bytes, again);
  }
};
using Pids = std::vector<std::uint32_t>;

TEST_F(Recalls, FreeAWaitersBytesOnlyOnceASampleShowsThemFree) {
  add();
  const Answer& job = ask(1, 60 * kGiB, kBatch);
  sample({on_gpu(1, 60 * kGiB)});
  const Answer& server = wait(2, 40 * kGiB, {.label = "server"});
  const Recall& recall = current(job).recall.value();
  EXPECT_EQ(std::tuple(recall.keep_bytes, recall.deadline, recall.waiter.name, recall.preempts),
            std::tuple(0U, now + 30s, "server", true));
  release(job);
  EXPECT_TRUE(server.pending() && wanted.contains("0"));
  sample({on_gpu(1, 60 * kGiB)});
  EXPECT_TRUE(server.pending());
  sample();
  EXPECT_EQ(server.bytes(), 40 * kGiB);
}

TEST_F(Recalls, SpareWhatAskedForNoneAndEqualsThatAreBusy) {
  add();
  ask(1, 20 * kGiB, {.priority = -5});
  ask(2, 20 * kGiB, {.preemptible = true});
  idle(ask(3, 20 * kGiB, {.priority = 1}));
  EXPECT_TRUE(wait(4, 20 * kGiB).pending());
  EXPECT_EQ(recalled_pids(), Pids{});
}

TEST_F(Recalls, AreNotMadeInVain) {
  add();
  ask(1, 40 * kGiB);
  ask(2, 30 * kGiB, kBatch);
  wait(3, 50 * kGiB);
  EXPECT_EQ(recalled_pids(), Pids{});
}

TEST_F(Recalls, PreferShrinkingIdlenessLowPriorityLowWorthAndYouth) {
  add();
  const auto job = [&](std::uint32_t process, std::int32_t priority) -> const Answer& {
    return ask(process, 10 * kGiB, {.priority = priority, .preemptible = true});
  };
  idle(job(1, 0), {.keep_bytes = 1, .worth = 9});
  idle(job(2, -1), {.worth = 9});
  idle(job(3, 0), {.worth = 1});
  idle(job(4, 0), {.worth = 2});
  const Answer& old = job(5, -1);
  job(6, -1);
  // Each waiter needs one more, as the GPU has 11.1 GiB left.
  const std::vector<Pids> expected = {{1}, {1, 2}, {1, 2, 3}, {1, 2, 3, 4}, {1, 2, 3, 4, 6}};
  for (std::size_t more = 0; more < expected.size(); ++more) {
    const Answer& waiter = wait(9, (19 + 11 * more) * kGiB);
    EXPECT_EQ(recalled_pids(), expected[more]);
    EXPECT_FALSE(current(old).recall);
    act()->cancel(waiter.call_id);
    EXPECT_EQ(recalled_pids(), Pids{});
  }
}

TEST_F(Recalls, PutBackWhatALargerGrantMakesNeedless) {
  add();
  ask(1, 50 * kGiB, kBatch);
  idle(ask(2, 10 * kGiB), {.keep_bytes = kGiB});
  ask(3, 10 * kGiB, kBatch);
  wait(4, 45 * kGiB);
  EXPECT_EQ(recalled_pids(), Pids{1});
}

TEST_F(Recalls, CoverSeveralGpusOrNone) {
  for (std::uint32_t gpu = 0; gpu < 3; ++gpu) {
    add();
    ask(gpu + 1, 70 * kGiB, gpu == 1 ? Request{} : kBatch);
  }
  const Answer& all = wait(8, 40 * kGiB, {.gpu_count = 3});
  EXPECT_EQ(recalled_pids(), Pids{});
  act()->cancel(all.call_id);
  wait(9, 40 * kGiB, {.gpu_count = 2});
  EXPECT_EQ(recalled_pids(), (Pids{1, 3}));
}

TEST_F(Recalls, ServeTwoWaitersWithOneGrantThatIsEnough) {
  add();
  ask(1, 20 * kGiB, kBatch);
  const Answer& large = ask(2, 50 * kGiB, kBatch);
  const Answer& first = wait(3, 20 * kGiB);
  const Answer& second = wait(4, 20 * kGiB);
  EXPECT_EQ(recalled_pids(), Pids{2});
  release(large);
  sample();
  EXPECT_TRUE(first.grant && second.grant);
}

TEST_F(Recalls, CountTheQuotaAndCanMakeRoomInIt) {
  start({.quota_bytes = {{7, 30 * kGiB}}});
  add();
  add();
  const Answer& own = ask(1, 20 * kGiB, {.owner = {7}, .devices = {"1"}});
  ask(2, 70 * kGiB, {.devices = {"0"}, .priority = -1, .preemptible = true});
  wait(3, 20 * kGiB, {.owner = {7}, .devices = {"0"}});
  EXPECT_EQ(recalled_pids(), Pids{});
  idle(own);
  EXPECT_EQ(recalled_pids(), (Pids{1, 2}));
  release(own);
  sample({}, "1");
  EXPECT_EQ(ask(1, 20 * kGiB, {.owner = {7}, .devices = {"1"}}).reason(),
            RefusalReason::kQueuedAhead);
}

TEST_F(Recalls, AreNotMadeForAWaiterThatTheQueueHoldsBack) {
  add();
  ask(1, 10 * kGiB);
  ask(2, 60 * kGiB, kBatch);
  wait(3, 75 * kGiB);
  wait(4, 30 * kGiB);
  EXPECT_EQ(recalled_pids(), Pids{});
  pass(30min);
  EXPECT_EQ(recalled_pids(), Pids{2});
}

TEST_F(Recalls, AreOnlyNamedToARequestThatDoesNotWait) {
  add();
  const Answer& model = ask(1, 60 * kGiB, {.label = "model"});
  idle(model, {.keep_bytes = 2 * kGiB});
  const Answer& refused = ask(2, 40 * kGiB);
  EXPECT_EQ(refused.message(),
            "40.0 GiB does not fit now; waiting would recall grant 1-1 to model (pid 1)");
  EXPECT_EQ(refused.refusal.value().would_recall.at(0).bytes, 58 * kGiB);
  EXPECT_EQ(recalled_pids(), Pids{});
}

TEST_F(Recalls, KeepWhatAPlanCountsOnFromAllButAHigherPriority) {
  add();
  const Answer& first = ask(1, 30 * kGiB);
  const Answer& second = ask(2, 30 * kGiB);
  idle(first, {.keep_bytes = kGiB});
  idle(second, {.keep_bytes = kGiB});
  const Answer& waiter = wait(3, 70 * kGiB);
  resize(first, kGiB);
  sample();
  pass(31s);
  EXPECT_EQ(asked_of(first), std::nullopt);
  EXPECT_EQ(resize(first, 30 * kGiB).reason(), RefusalReason::kQueuedAhead);
  const Answer& refused = ask(4, 10 * kGiB, kBatch);
  EXPECT_TRUE(mentions(refused.message(), "kept for it"));
  const WaiterAhead& ahead = refused.refusal.value().waiter_ahead.value();
  EXPECT_EQ(ahead.waiter.pid, 3U);
  ASSERT_EQ(ahead.blocking_grants.size(), 1U);
  EXPECT_EQ(ahead.blocking_grants[0].grant_id, format_grant_id(second.id()));
  EXPECT_TRUE(ask(5, kGiB).grant) << "the plan does not need that";
  EXPECT_LT(ledger->within_reach(status()), kGiB);
  EXPECT_TRUE(ask(6, 10 * kGiB, {.priority = 1}).grant);
  EXPECT_TRUE(waiter.pending());
  EXPECT_EQ(recalled_pids(), Pids{});
}

TEST_F(Recalls, MoveOnWhenAHolderDeclinesButAPreemptionCannotBeDeclined) {
  add();
  const Answer& model = ask(1, 35 * kGiB);
  const Answer& job = ask(2, 35 * kGiB, kBatch);
  idle(model);
  wait(3, 30 * kGiB);
  EXPECT_FALSE(current(model).recall.value().preempts);
  busy(model);
  busy(job);
  EXPECT_EQ(recalled_pids(), Pids{2});
}

TEST_F(Recalls, AreWithdrawnWhenTheWaiterIsServedOtherwise) {
  add();
  const Answer& other = ask(1, 35 * kGiB);
  ask(2, 35 * kGiB, kBatch);
  const Answer& waiter = wait(3, 30 * kGiB);
  release(other);
  sample();
  EXPECT_TRUE(waiter.grant);
  EXPECT_EQ(recalled_pids(), Pids{});
}

TEST_F(Recalls, LookElsewhereTenSecondsAfterTheDeadline) {
  add();
  const Answer& older = ask(1, 35 * kGiB, kBatch);
  const Answer& deaf = ask(2, 35 * kGiB, kBatch);
  const Answer& waiter = wait(3, 30 * kGiB);
  pass(40s - 1ms);
  EXPECT_EQ(recalled_pids(), Pids{2});
  pass(1ms);
  EXPECT_TRUE(current(deaf).late());
  EXPECT_EQ(recalled_pids(), (Pids{1, 2}));
  release(older);
  sample();
  EXPECT_TRUE(waiter.grant);
  EXPECT_EQ(status().granted_bytes, 65 * kGiB);
}

TEST_F(Recalls, LetALateHolderFreezeNothingForEver) {
  add();
  const Answer& prompt = ask(1, 35 * kGiB, kBatch);
  ask(2, 35 * kGiB, kBatch);
  wait(3, 70 * kGiB, {}, kForever);
  const Answer& again = requeue(prompt);
  sample();
  pass(30min);
  EXPECT_TRUE(again.pending());
  pass(30s);
  EXPECT_TRUE(again.grant);
  EXPECT_EQ(recalled_pids(), Pids{2});
}

TEST_F(Recalls, GiveAHolderThatHasYieldedTimeToFree) {
  add();
  ask(1, 35 * kGiB, kBatch);
  const Answer& slow = ask(2, 35 * kGiB, kBatch);
  const std::vector<GpuProcess> both = {on_gpu(1, 35 * kGiB), on_gpu(2, 35 * kGiB)};
  sample(both);
  wait(3, 30 * kGiB);
  release(slow);
  sample(both);
  pass(39s);
  EXPECT_EQ(recalled_pids(), Pids{});
  pass(1s);
  EXPECT_EQ(recalled_pids(), Pids{1});
}

TEST_F(Recalls, LetAPreemptibleRequestPassAWaiterThatCouldRecallIt) {
  add();
  const Answer& server = ask(1, 30 * kGiB);
  wait(2, 70 * kGiB);
  EXPECT_EQ(ask(3, 40 * kGiB, {.priority = -1}).reason(), RefusalReason::kQueuedAhead);
  EXPECT_EQ(ask(3, 40 * kGiB, {.preemptible = true}).reason(), RefusalReason::kQueuedAhead);
  EXPECT_TRUE(ask(3, 40 * kGiB, kBatch).grant);
  release(server);
  EXPECT_EQ(recalled_pids(), Pids{3});
}

TEST_F(Recalls, NeverStopTheRunAroundTheirWaiter) {
  add();
  idle(ask(1, 60 * kGiB, {.encloses_command = true}));
  wait(2, 40 * kGiB, {.ancestors = {pid(1)}});
  EXPECT_EQ(recalled_pids(), Pids{});
}

TEST_F(Recalls, GiveNoRequestInsideAPreemptibleRunAHigherPriority) {
  add();
  const Request run{.priority = -1, .encloses_command = true, .preemptible = true};
  ask(1, 30 * kGiB, run);
  ask(2, 30 * kGiB, run);
  EXPECT_TRUE(wait(3, 20 * kGiB, {.ancestors = {pid(1)}}).pending());
  EXPECT_EQ(recalled_pids(), Pids{});
}

TEST_F(Recalls, AreNamedToAWaiterThatGivesUp) {
  add();
  const Answer& job = ask(1, 60 * kGiB, kBatch);
  const Answer& hasty = wait(2, 40 * kGiB, {}, 5s);
  EXPECT_TRUE(mentions(resize(job, 61 * kGiB).message(), "61.0 GiB: it is recalled"));
  pass(5s);
  EXPECT_TRUE(
      mentions(hasty.message(), "recalled grant 1-1 to unnamed (pid 1), with 25s of grace"));
}

TEST_F(Recalls, RequeueAPreemptedGrantInItsOldPlace) {
  add();
  const Answer& job = ask(1, 60 * kGiB, kBatch);
  const Answer& next = wait(2, 60 * kGiB, kBatch);
  const Answer& urgent = wait(3, 60 * kGiB);
  const Answer& again = requeue(job);
  sample();
  release(urgent);
  sample();
  EXPECT_TRUE(again.grant && next.pending());
}

TEST_F(Recalls, RequeueAnIdleGrantLastAndLetItRecallNoEqual) {
  add();
  const Answer& first = ask(1, 60 * kGiB, kBatch);
  idle(first);
  const Answer& second = wait(2, 60 * kGiB, kBatch);
  const Answer& again = requeue(first);
  sample();
  idle(second);
  EXPECT_TRUE(again.pending());
  EXPECT_EQ(recalled_pids(), Pids{});
}

TEST_F(Recalls, SurviveARestartWithTheirDeadline) {
  add();
  const Answer& model = ask(1, 60 * kGiB);
  idle(model, {.keep_bytes = kGiB, .worth = 2});
  wait(2, 40 * kGiB, {.request_id = "w"});
  const Instant deadline = now + 30s;
  now += 5s;
  restart();
  EXPECT_EQ(current(model).idle, (Idle{kGiB, false, 2}));
  sample();
  set_health(Health::kHealthy);
  const Answer& waiter = wait(2, 40 * kGiB, {.request_id = "w"});
  EXPECT_EQ(current(model).recall.value().deadline, deadline);
  resize(model, kGiB);
  sample();
  EXPECT_TRUE(waiter.grant);
}

TEST_F(Recalls, AreMadeAfterACrashBetweenAWaitersArrivalAndTheEndOfItsBatch) {
  add();
  const Answer& job = ask(1, 60 * kGiB, kBatch);
  const Request request{.min_bytes = 40 * kGiB, .max_bytes = 40 * kGiB, .request_id = "w"};
  ASSERT_TRUE(ledger->acquire(CallId{1000}, request, 1h, now));
  ASSERT_EQ(stored_waiters.size(), 1U);
  ASSERT_EQ(recalled_pids(), Pids{});
  restart();
  sample();
  set_health(Health::kHealthy);
  const Answer& waiter = wait(0, 40 * kGiB, request);
  EXPECT_EQ(std::tuple(ledger->queue().size(), asked_of(job), current(job).recall_count),
            std::tuple(1U, 0U, 1U));
  release(job);
  sample();
  EXPECT_TRUE(waiter.grant);
}

TEST_F(Recalls, WaitForADiskThatCanStoreTheGrant) {
  add();
  ask(1, 60 * kGiB, kBatch);
  disk_is_full = true;
  wait(2, 40 * kGiB);
  EXPECT_EQ(recalled_pids(), Pids{});
  disk_is_full = false;
  pass(kStoreRetry);
  EXPECT_EQ(recalled_pids(), Pids{1});
}

TEST_F(Recalls, ServeMoreWaitersThanThereArePlans) {
  DeviceSettings roomy;
  roomy.max_active_attempts = 4096;
  add(h100(), roomy);
  const Answer& job = ask(1, kH100Grantable, kBatch);
  for (std::size_t waiter = 0; waiter < kMostPlans + 5; ++waiter) {
    wait(2, kMiB);
  }
  release(job);
  sample();
  EXPECT_EQ(ledger->grants().size(), kMostPlans + 5);
}

}  // namespace
}  // namespace gpuadmit::core
