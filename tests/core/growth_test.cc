// Growth that waits, and grants that linger.
#include "tests/core/support.h"

namespace gpuadmit::core {
namespace {

class Growth : public LedgerFixture {};

TEST_F(Growth, WaitsAndHoldsNewcomersBack) {
  add();
  const Answer& own = ask(1, 10 * kGiB);
  const Answer& other = ask(2, 40 * kGiB);
  const Answer& grown = resize(own, 70 * kGiB, 1h);
  EXPECT_EQ(ask(3, 20 * kGiB).reason(), RefusalReason::kQueuedAhead);
  release(other);
  sample();
  EXPECT_EQ(grown.bytes(), 70 * kGiB);
  EXPECT_FALSE(grown.abandon_if_unheard) << "its holder has the grant already";
}

TEST_F(Growth, EndsIdlenessAndRecalls) {
  add();
  const Answer& asleep = ask(1, kGiB);
  const Answer& awake = ask(2, 60 * kGiB);
  act()->set_idle(asleep.id(), Idle{});
  act()->set_idle(awake.id(), Idle{.keep_bytes = kGiB});
  resize(asleep, 60 * kGiB, 1h);
  EXPECT_FALSE(current(asleep).idle);
  EXPECT_EQ(current(awake).recall.value().waiter.grant_id, format_grant_id(asleep.id()));
}

TEST_F(Growth, IsRefusedWhereTwoWouldEachNeedTheOthersEnd) {
  add();
  const Answer& first = ask(1, 30 * kGiB);
  const Answer& second = ask(2, 30 * kGiB);
  const Answer& earlier = resize(first, 60 * kGiB, 1h);
  const Answer& later = resize(second, 60 * kGiB, 1h);
  EXPECT_EQ(later.reason(), RefusalReason::kWouldDeadlock);
  EXPECT_TRUE(mentions(later.message(), "grant 1-1"));
  EXPECT_TRUE(earlier.pending());
  EXPECT_EQ(resize(second, 40 * kGiB, 1h).bytes(), 40 * kGiB);
}

TEST_F(Growth, PreemptsRatherThanDeadlocks) {
  add();
  const Answer& job = ask(1, 30 * kGiB, {.priority = -1, .preemptible = true});
  const Answer& server = ask(2, 30 * kGiB);
  resize(job, 60 * kGiB, 1h);
  EXPECT_TRUE(resize(server, 60 * kGiB, 1h).pending());
  EXPECT_TRUE(current(job).recall);
}

TEST_F(Growth, KeepsItsPlaceThroughARestartAndYieldsToALaterResize) {
  add();
  const Answer& own = ask(1, 10 * kGiB);
  ask(2, 60 * kGiB);
  resize(own, 40 * kGiB, 1h);
  const Rank place = ledger->queue().begin()->first;
  restart();
  const Answer& retry = resize(own, 40 * kGiB, 1h);
  EXPECT_TRUE(ledger->queue().size() == 1 && ledger->queue().contains(place));
  EXPECT_EQ(resize(own, 5 * kGiB).bytes(), 5 * kGiB);
  EXPECT_EQ(retry.reason(), RefusalReason::kWaitElapsed);
}

class Lingering : public LedgerFixture {
 protected:
  const Answer& die_and_linger(Request request = {}) {
    add();
    request.owner = {7};
    request.label = "server";
    request.linger_ms = 60'000;
    ask(9, kGiB);
    const Answer& held = ask(1, 60 * kGiB, request);
    sample({on_gpu(1, 60 * kGiB)});
    act()->process_exited(pid(1), now);
    return held;
  }
  const Request successor{.owner = {7}, .label = "server"};
};

TEST_F(Lingering, HandsTheBytesAndTheLaneToASuccessorAheadOfTheQueue) {
  start({.quota_bytes = {{7, 60 * kGiB}}});
  const Answer& old = die_and_linger();
  const Instant created = now;
  const Answer& waiter = wait(2, 60 * kGiB, {.priority = 5});
  pass(50s);
  Request range = successor;
  range.max_bytes = 70 * kGiB;
  const Answer& next = ask(3, 10 * kGiB, range);
  EXPECT_TRUE(next.pending()) << "no sample has shown the old process gone";
  sample();
  EXPECT_EQ(next.bytes(), 60 * kGiB);
  EXPECT_EQ(next.grant.value().devices[0].lane, 1U);
  EXPECT_EQ(next.grant.value().created, created);
  EXPECT_EQ(end_of(old), EndReason::kProcessExited);
  sample();
  EXPECT_TRUE(waiter.pending());
  EXPECT_EQ(status().granted_bytes, 61 * kGiB);
}

TEST_F(Lingering, IsForNobodyElseAndEnds) {
  die_and_linger();
  sample();
  EXPECT_FALSE(ask(3, 60 * kGiB, {.owner = {8}, .label = "server"}).grant);
  EXPECT_FALSE(ask(3, 60 * kGiB, {.owner = {7}, .label = "other"}).grant);
  EXPECT_TRUE(mentions(ask(3, 60 * kGiB + 1, successor).message(), "lingers with this label"));
  const Answer& waiter = wait(2, 60 * kGiB);
  pass(60s - 1ms);
  sample();
  EXPECT_TRUE(waiter.pending());
  pass(1ms);
  sample();
  EXPECT_TRUE(waiter.grant);
}

TEST_F(Lingering, GrantsNoBytesThatAnOrphanStillUses) {
  die_and_linger();
  sample({on_gpu(5, 50 * kGiB, {1})});
  const Answer& next = wait(3, 60 * kGiB, successor);
  EXPECT_TRUE(next.pending());
  sample();
  EXPECT_TRUE(next.grant);
}

TEST_F(Lingering, EndsAtOnceForAWaiterThatMayRecallIt) {
  const Answer& old = die_and_linger({.priority = -1, .preemptible = true});
  sample();
  EXPECT_FALSE(ask(3, 60 * kGiB, successor).grant) << "it would escape preemption";
  const Answer& waiter = wait(2, 60 * kGiB);
  sample();
  EXPECT_TRUE(waiter.grant && end_of(old));
}

TEST_F(Lingering, IsNotForARecalledGrant) {
  add();
  const Answer& job =
      ask(1, 60 * kGiB, {.priority = -1, .label = "job", .preemptible = true, .linger_ms = 60'000});
  wait(2, 60 * kGiB);
  act()->process_exited(pid(1), now);
  EXPECT_EQ(end_of(job), EndReason::kProcessExited);
}

TEST_F(Lingering, IsNeitherLostNorDoubledByAFailingDisk) {
  const Answer& old = die_and_linger();
  sample();
  const Grant row = stored_grants.at(old.id());
  Request again = successor;
  again.linger_ms = 60'000;
  again.request_id = "next";
  const Answer& unstored = ask(3, 60 * kGiB, again);
  act()->take_back(unstored.id(), {}, now);
  EXPECT_TRUE(current(unstored).lingers());
  sample();
  const Answer& next = ask(3, 60 * kGiB, again);
  ASSERT_TRUE(next.grant);

  stored_grants[old.id()] = row;
  restart();
  EXPECT_TRUE(end_of(old) && !end_of(next));
}

TEST_F(Lingering, GetsItsTimeAgainAfterARestart) {
  const Answer& old = die_and_linger();
  now += 10min;
  restart();
  pass(59s);
  EXPECT_TRUE(current(old).lingers());
  pass(1s);
  EXPECT_TRUE(end_of(old));
}

}  // namespace
}  // namespace gpuadmit::core
