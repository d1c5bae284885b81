// Recalls that are for no waiter, and grants that become idle for lack of work.
#include "tests/core/support.h"

namespace gpuadmit::core {
namespace {

class MustEnd : public LedgerFixture {
 protected:
  void SetUp() override { add(); }
  // As the daemon's timer does.
  void run_for(Duration time) {
    now += time;
    if (std::min(ledger->next_deadline(), ledger->next_time_limit()) <= now) {
      ledger->advance(now);
    }
  }
  [[nodiscard]] std::optional<RecallCause> cause_of(const Answer& held) const {
    const std::optional<Recall>& recall = current(held).recall;
    return recall ? std::optional(recall->cause) : std::nullopt;
  }
  void ask_to_stop(const Answer& held) { act()->recall(held.id(), "root", now); }
};

TEST_F(MustEnd, ATimeLimitRecallsItsGrantWithItsGrace) {
  const Answer& job = ask(1, kGiB, {.grace_ms = 5000, .max_time_ms = 60'000});
  run_for(1min - 1ms);
  EXPECT_FALSE(cause_of(job));
  run_for(1ms);
  const Recall& recall = current(job).recall.value();
  EXPECT_EQ(std::tuple(recall.cause, recall.keep_bytes, recall.deadline, recall.preempts),
            std::tuple(RecallCause::kTimeLimit, 0U, now + 5s, true));
  EXPECT_TRUE(mentions(recall.waiter.name, "time limit of 1m"));
  EXPECT_EQ(ledger->next_time_limit(), kNever);
  run_for(5s + kLateAfter);
  EXPECT_TRUE(current(job).late());
}

TEST_F(MustEnd, ATimeLimitCountsFromTheGrantAndGoesWithIt) {
  const Answer& before = ask(1, 60 * kGiB);
  const Answer& job = wait(2, 60 * kGiB, {.max_time_ms = 60'000});
  run_for(10min);
  release(before);
  sample();
  EXPECT_EQ(ledger->next_time_limit(), now + 1min);
  release(job);
  EXPECT_EQ(ledger->next_time_limit(), kNever);
}

TEST_F(MustEnd, ASuccessorInheritsTheClock) {
  const Request server{.label = "server", .linger_ms = 60'000, .max_time_ms = 600'000};
  ask(1, kGiB, server);
  run_for(9min);
  act()->process_exited(pid(1), now);
  sample();
  const Answer& successor = ask(2, kGiB, server);
  ASSERT_TRUE(successor.grant.value().origin);
  run_for(1min);
  EXPECT_EQ(cause_of(successor), RecallCause::kTimeLimit);
}

TEST_F(MustEnd, ALingeringGrantEndsAtItsTimeLimitAndARecalledOneNeverLingers) {
  const Request server{.label = "server", .linger_ms = 600'000, .max_time_ms = 60'000};
  const Answer& lingering = ask(1, kGiB, server);
  const Answer& running = ask(2, kGiB, server);
  act()->process_exited(pid(1), now);
  EXPECT_TRUE(current(lingering).lingers());
  run_for(1min);
  EXPECT_EQ(end_of(lingering), EndReason::kProcessExited);
  act()->process_exited(pid(2), now);
  EXPECT_EQ(end_of(running), EndReason::kProcessExited);
}

TEST_F(MustEnd, ATimeLimitRunsOnThroughARestart) {
  const Answer& early = ask(1, kGiB, {.max_time_ms = 60'000});
  const Answer& later = ask(2, kGiB, {.max_time_ms = 600'000});
  now += 5min;
  restart();
  const Instant deadline = now + kDefaultGrace;
  EXPECT_EQ(current(early).recall.value().deadline, deadline);
  EXPECT_EQ(ledger->next_time_limit(), now + 5min);
  now += 1s;
  restart();
  EXPECT_EQ(current(early).recall.value().deadline, deadline);
  EXPECT_EQ(current(early).recall_count, 1);
  EXPECT_FALSE(cause_of(later));
}

TEST_F(MustEnd, NoStallPutsATimeLimitOff) {
  const Answer& job = ask(1, kGiB, {.max_time_ms = 60'000});
  now += 1min;
  act()->postpone_deadlines(1min);
  EXPECT_EQ(cause_of(job), RecallCause::kTimeLimit);
}

TEST_F(MustEnd, NobodyElseIsPreemptedInItsPlace) {
  const Answer& timed = ask(1, 35 * kGiB, {.priority = 5, .max_time_ms = 60'000});
  const Answer& batch = ask(2, 35 * kGiB, {.priority = -1, .preemptible = true});
  run_for(1min);
  const Answer& waiter = wait(3, 30 * kGiB);
  EXPECT_FALSE(cause_of(batch));
  EXPECT_EQ(cause_of(timed), RecallCause::kTimeLimit);
  release(timed);
  sample();
  EXPECT_TRUE(waiter.grant && !cause_of(batch));
}

TEST_F(MustEnd, AnotherIsPreemptedOnceItIsLate) {
  ask_to_stop(ask(1, 35 * kGiB));
  const Answer& batch = ask(2, 35 * kGiB, {.priority = -1, .preemptible = true});
  wait(3, 30 * kGiB);
  run_for(kDefaultGrace + kLateAfter);
  EXPECT_EQ(cause_of(batch), RecallCause::kWaiter);
}

TEST_F(MustEnd, AWaiterGoesOnCountingOnItAfterARestart) {
  const Answer& first = ask(1, 35 * kGiB);
  ask_to_stop(first);
  const Answer& batch = ask(2, 35 * kGiB, {.priority = -1, .preemptible = true});
  wait(3, 30 * kGiB, {.request_id = "a"});
  restart();
  sample();
  set_health(Health::kHealthy);
  const Answer& again = wait(3, 30 * kGiB, {.request_id = "a"});
  EXPECT_FALSE(cause_of(batch));
  release(first);
  sample();
  EXPECT_TRUE(again.grant);
}

TEST_F(MustEnd, ARequestToStopNamesWhoAskedAndIsNeverWithdrawn) {
  const Answer& job = ask(1, 60 * kGiB);
  ask_to_stop(job);
  const Instant deadline = now + kDefaultGrace;
  EXPECT_EQ(current(job).recall.value().waiter.user, "root");
  run_for(1s);
  act()->cancel(wait(2, 60 * kGiB).call_id);
  act()->set_idle(job.id(), Idle{});
  act()->set_idle(job.id(), std::nullopt);
  resize(job, kGiB);
  ask_to_stop(job);
  EXPECT_EQ(cause_of(job), RecallCause::kAsked);
  EXPECT_EQ(current(job).recall.value().deadline, deadline);
}

TEST_F(MustEnd, ItCannotGrowAndItsWaitingGrowthIsRefused) {
  ask(1, 60 * kGiB);
  const Answer& job = ask(2, kGiB);
  const Answer& growth = resize(job, 30 * kGiB, 1h);
  ask_to_stop(job);
  EXPECT_FALSE(growth.refusal.value().waiting_can_help);
  EXPECT_EQ(resize(job, 2 * kGiB, 1h).reason(), RefusalReason::kQueuedAhead);
}

TEST_F(MustEnd, APreemptedHolderKeepsItsDeadlineAndOneAskedToShrinkGetsItsGraceAgain) {
  const Answer& batch = ask(1, 35 * kGiB, {.priority = -1, .preemptible = true});
  const Answer& server = ask(2, 35 * kGiB);
  act()->set_idle(server.id(), Idle{kGiB});
  wait(3, 70 * kGiB);
  run_for(10s);
  ask_to_stop(batch);
  ask_to_stop(server);
  EXPECT_EQ(current(batch).recall.value().deadline, now + kDefaultGrace - 10s);
  EXPECT_EQ(current(server).recall.value().deadline, now + kDefaultGrace);
  EXPECT_EQ(current(server).recall.value().keep_bytes, 0);
}

TEST_F(MustEnd, ItRequeuesLast) {
  Request batch{.priority = -1, .preemptible = true, .max_time_ms = 60'000};
  const Answer& job = ask(1, 60 * kGiB, batch);
  const Answer& other = wait(2, 60 * kGiB, batch);
  run_for(1min);
  batch.requeues = format_grant_id(job.id());
  const Answer& again = wait(1, 60 * kGiB, batch);
  sample();
  EXPECT_TRUE(other.grant && again.pending());
}

TEST_F(MustEnd, ARequestToStopAGrantThatHasEndedDoesNothing) {
  const Answer& job = ask(1, kGiB);
  release(job);
  ask_to_stop(job);
  EXPECT_EQ(end_of(job), EndReason::kReleased);
  EXPECT_TRUE(ledger->recallable().empty());
}

// Process 2 is on the GPU for the grant of its parent, which yields after ten idle seconds.
class LackOfWork : public LedgerFixture {
 protected:
  using Pids = std::vector<std::uint32_t>;
  using Active = std::optional<Pids>;

  void SetUp() override {
    add();
    id_ = ask(1, 60 * kGiB, {.yield_when_idle_ms = 10'000}).id();
    watch(2s, Pids{2});
  }
  // A sample each second.
  void watch(Duration time, const Active& active = Pids()) {
    for (const Instant end = now + time; now < end;) {
      now += 1s;
      act()->apply_sample("0", {.serial = ledger->begin_sample("0"),
                                .processes = {on_gpu(2, used, {1}), on_gpu(9, kGiB)},
                                .active_pids = active,
                                .taken = now});
    }
  }
  [[nodiscard]] const Grant& notebook() const { return ledger->grants().at(id_); }

  Bytes used = kGiB;

 private:
  GrantId id_{};
};

TEST_F(LackOfWork, MakesAGrantIdleAndWorkMakesItBusyAgain) {
  const Instant last_work = now;
  watch(9s);
  EXPECT_FALSE(notebook().idle);
  watch(1s, Pids{9});
  EXPECT_TRUE(notebook().idle);
  EXPECT_EQ(ledger->used_at(notebook(), now), last_work);
  watch(1s, Pids{2});
  EXPECT_FALSE(notebook().idle);
}

TEST_F(LackOfWork, LetsAWaiterRecallTheGrantWhoseCheckpointThenDoesNotDecline) {
  wait(3, 60 * kGiB);
  watch(10s);
  EXPECT_FALSE(notebook().recall.value().preempts);
  watch(1s, Pids{2});
  EXPECT_TRUE(notebook().recall);
}

TEST_F(LackOfWork, IsEndedByAnAllocation) {
  watch(10s);
  used += kMiB;
  watch(1s);
  EXPECT_FALSE(notebook().idle);
}

TEST_F(LackOfWork, IsNotAssumedWhereTheDriverCannotTell) {
  watch(1min, std::nullopt);
  EXPECT_FALSE(notebook().idle || ledger->used_at(notebook(), now));
}

TEST_F(LackOfWork, IsNotAssumedOfAGapBetweenSamples) {
  now += 1min;
  watch(11s);
  EXPECT_FALSE(notebook().idle);
  watch(1s);
  EXPECT_TRUE(notebook().idle);
}

TEST_F(LackOfWork, CountsAfreshOnceTheHolderSaysThatItIsBusy) {
  watch(10s);
  act()->set_idle(notebook().id, std::nullopt);
  watch(10s);
  EXPECT_FALSE(notebook().idle);
  watch(1s);
  EXPECT_TRUE(notebook().idle);
}

TEST_F(LackOfWork, LeavesAloneWhatTheHolderHasOfferedItself) {
  act()->set_idle(notebook().id, Idle{kGiB});
  watch(20s);
  watch(1s, Pids{2});
  EXPECT_EQ(notebook().idle, Idle{kGiB});
}

TEST_F(LackOfWork, MakesNoGrantIdleThatDidNotAskOrHasNoProcess) {
  const Answer& plain = ask(3, kGiB);
  const Answer& lease = ask(0, kGiB, {.ttl = 1h, .yield_when_idle_ms = 1000});
  const Instant granted = now;
  watch(1min);
  EXPECT_FALSE(current(plain).idle || current(lease).idle);
  EXPECT_EQ(ledger->used_at(current(plain), now), granted);
}

TEST_F(LackOfWork, OnOneGpuIsNotEnough) {
  add();
  const Answer& both = ask(3, kGiB, {.gpu_count = 2, .yield_when_idle_ms = 5000});
  const auto watch_both = [&](const Active& on_second) {
    for (int i = 0; i < 10; ++i) {
      watch(1s);
      act()->apply_sample("1", {.serial = ledger->begin_sample("1"),
                                .processes = {on_gpu(3, kGiB)},
                                .active_pids = on_second,
                                .taken = now});
    }
  };
  watch_both(Pids{3});
  EXPECT_FALSE(current(both).idle);
  watch_both(Pids());
  EXPECT_TRUE(current(both).idle);
}

TEST_F(LackOfWork, IsRememberedThroughARestart) {
  const Instant last_work = now;
  watch(2min);
  stored_grants.begin()->second.devices.front().used_bytes = 0;  // which the store does not keep
  restart();
  watch(2s);
  EXPECT_TRUE(notebook().idle);
  EXPECT_EQ(ledger->used_at(notebook(), now), last_work);
  watch(1s, Pids{2});
  EXPECT_FALSE(notebook().idle);
}

}  // namespace
}  // namespace gpuadmit::core
