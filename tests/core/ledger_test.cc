// Grants: their limits, placement, sizes, leases, request ids, quotas and recovery.
#include "tests/core/support.h"

namespace gpuadmit::core {
namespace {

using Grants = LedgerFixture;

TEST_F(Grants, NeverPromiseTheSameBytesTwice) {
  add();
  for (std::uint32_t process = 1; process <= 64; ++process) {
    EXPECT_EQ(ask(process, 10 * kGiB).grant.has_value(), process <= 7);
  }
}

TEST_F(Grants, ThatCanNeverFitAreRefusedAtOnceWithTheCause) {
  add();
  add(t4(), {.stream_pool_size = 200});
  const auto cause = [&](Bytes bytes, const Request& request) {
    const Answer& answer = wait(1, bytes, request);
    EXPECT_EQ(answer.reason(), RefusalReason::kNeverFits);
    EXPECT_FALSE(answer.refusal.value().waiting_can_help);
    return answer.message();
  };
  EXPECT_TRUE(mentions(cause(kH100Grantable + 1, {}), "is 76.1 GiB (81747155019 bytes)"));
  EXPECT_TRUE(mentions(cause(kMaxBytes, {.processes = 4096}), "with 4096 CUDA contexts"));
  EXPECT_TRUE(mentions(cause(20 * kGiB, {.gpu_count = 2}), "(14205063792 bytes)"));
  EXPECT_TRUE(mentions(cause(1, {.gpu_count = 3}), "needs 3 GPUs, and 2 can be used"));
  EXPECT_TRUE(mentions(cause(1, {.min_capability = Capability{10, 0}}), "capability 10.0"));
  EXPECT_TRUE(mentions(cause(1, {.streams = 201}), "the most is 200"));
  EXPECT_TRUE(mentions(cause(1, {.gpu_count = 2, .streams = 150}), "the most is 128"));
  EXPECT_TRUE(mentions(cause(20 * kGiB, {.streams = 150}), "with 150 streams is 13.2 GiB"));
  EXPECT_TRUE(ask(1, kH100Grantable).grant);
}

TEST_F(Grants, ChargeAContextForEachHolderAfterTheFirst) {
  add(t4());
  EXPECT_TRUE(ask(1, 6700 * kMiB).grant);
  const Answer& second = ask(2, 6700 * kMiB);
  EXPECT_EQ(second.refusal.value().devices.at(0).own_context_bytes, 640 * kMiB);
  EXPECT_TRUE(ask(1, 6700 * kMiB).grant);
}

TEST_F(Grants, ChargeEachContextThatTheyDeclare) {
  add();
  ask(1, kGiB, {.processes = 3});
  ask(1, kGiB, {.processes = 1});
  ask(0, kGiB, {.ttl = 1min});
  ask(0, kGiB, {.ttl = 1min});
  EXPECT_EQ(status().context_bytes, 5 * kGiB);
  EXPECT_EQ(status().available_bytes, kH100Grantable - 10 * kGiB);
}

TEST_F(Grants, TakeAnAttemptAndTheLowestFreeLane) {
  add(h100(), {.max_active_attempts = 3});
  const Answer& first = ask(1, kGiB);
  const Answer& second = ask(2, kGiB);
  EXPECT_EQ(ask(3, kGiB).grant.value().devices[0].lane, 2U);
  EXPECT_EQ(ask(4, kGiB).reason(), RefusalReason::kNoFreeAttempt);
  release(second);
  release(first);
  EXPECT_EQ(ask(4, kGiB).grant.value().devices[0].lane, 0U);
  EXPECT_EQ(ask(5, kGiB).grant.value().devices[0].lane, 1U);
}

TEST_F(Grants, ShareTheStreamPool) {
  add(h100(), {.stream_pool_size = 4});
  const Answer& wide = ask(1, kGiB, {.streams = 3});
  EXPECT_EQ(ask(2, kGiB, {.streams = 2}).reason(), RefusalReason::kNoFreeStreams);
  EXPECT_TRUE(ask(2, kGiB).grant);
  release(wide);
  EXPECT_EQ(status().free_streams, 3U);
}

TEST_F(Grants, GoToTheEmptiestDeviceOrWithPackTheFullestThatFits) {
  add();
  add();
  add(t4());
  EXPECT_EQ(ask(1, 30 * kGiB).devices(), "0");
  EXPECT_EQ(ask(2, 20 * kGiB).devices(), "1");
  EXPECT_EQ(ask(3, kGiB, {.pack = true}).devices(), "2");
  EXPECT_EQ(ask(4, 20 * kGiB, {.pack = true}).devices(), "0");
  EXPECT_EQ(ask(5, kGiB, {.min_capability = Capability{8, 0}, .pack = true}).devices(), "0");
  EXPECT_EQ(ask(6, kGiB, {.devices = {"2"}}).devices(), "2");
}

TEST_F(Grants, OnSeveralGpusAreAllOrNoneAndOfOneSize) {
  add();
  add(t4());
  add();
  ask(1, 50 * kGiB, {.devices = {"0"}});
  EXPECT_TRUE(ask(2, 30 * kGiB, {.gpu_count = 2}).refusal);
  EXPECT_EQ(status("2").granted_bytes, 0U);
  const Answer& both = ask(2, kGiB, {.max_bytes = 70 * kGiB, .gpu_count = 2});
  EXPECT_EQ(both.devices(), "0,2");
  EXPECT_EQ(both.bytes(), kH100Grantable - 51 * kGiB);
}

TEST_F(Grants, AreNotMadeByADryRun) {
  add();
  EXPECT_EQ(ask(1, 70 * kGiB, {.dry_run = true, .request_id = "a"}).bytes(), 70 * kGiB);
  EXPECT_TRUE(stored_grants.empty());
  EXPECT_TRUE(ask(2, 70 * kGiB).grant);
  EXPECT_EQ(wait(1, 70 * kGiB, {.dry_run = true}).reason(), RefusalReason::kInsufficientMemory);
}

TEST_F(Grants, GrowAtOnceOrAreRefusedAndKeepTheirSize) {
  add();
  const Answer& held = ask(1, 10 * kGiB);
  ask(2, 50 * kGiB);
  EXPECT_EQ(resize(held, kMaxBytes).reason(), RefusalReason::kNeverFits);
  EXPECT_EQ(resize(held, kH100Grantable - 51 * kGiB + 1).reason(),
            RefusalReason::kInsufficientMemory);
  EXPECT_EQ(current(held).bytes, 10 * kGiB);
  EXPECT_TRUE(resize(held, kH100Grantable - 51 * kGiB).grant);
  release(held);
  EXPECT_EQ(resize(held, kGiB).refusal.value().ending.value().reason, EndReason::kReleased);
}

TEST_F(Grants, AreKeptAndMayShrinkOnADeviceThatDrainsOrIsUnknown) {
  add();
  const Answer& held = ask(1, 10 * kGiB);
  for (const Health health : {Health::kDraining, Health::kUnknown}) {
    set_health(health);
    EXPECT_EQ(ask(2, kGiB).reason(), RefusalReason::kDeviceUnavailable);
    EXPECT_EQ(resize(held, 11 * kGiB).reason(), RefusalReason::kDeviceUnavailable);
    EXPECT_TRUE(resize(held, current(held).bytes - 1).grant);
    EXPECT_EQ(status().available_bytes, 0U);
  }
}

TEST_F(Grants, EndOnAllTheirDevicesWhenOneFaultsOrIsReset) {
  add();
  add();
  const Answer& both = ask(1, kGiB, {.gpu_count = 2});
  const Answer& other = ask(2, kGiB, {.devices = {"1"}});
  set_health(Health::kFaulted);
  EXPECT_EQ(end_of(both), EndReason::kDeviceFaulted);
  Record record = *records[1];
  act()->set_record("1", std::make_shared<const Record>(record));
  EXPECT_EQ(end_of(other), std::nullopt);
  ++record.device_health_generation;
  act()->set_record("1", std::make_shared<const Record>(record));
  EXPECT_EQ(end_of(other), EndReason::kDeviceReset);
  EXPECT_EQ(ask(3, kGiB).grant.value().devices[0].generation, 2U);
}

TEST_F(Grants, EndWithTheirProcessAndNotWithItsNamesake) {
  add();
  const Answer& first = ask(1, kGiB);
  const Answer& second = ask(1, kGiB);
  act()->process_exited({1, 5}, now);
  EXPECT_EQ(ledger->grants().size(), 2U);
  act()->process_exited(pid(1), now);
  release(first);
  EXPECT_EQ(end_of(first), EndReason::kProcessExited);
  EXPECT_EQ(end_of(second), EndReason::kProcessExited);
}

TEST_F(Grants, AreRefusedWhileTheyCannotBeStoredButStillEnd) {
  add();
  const Answer& held = ask(1, 2 * kGiB);
  disk_is_full = true;
  EXPECT_TRUE(mentions(ask(2, kGiB).message(), "the disk is full"));
  EXPECT_EQ(resize(held, 3 * kGiB).reason(), RefusalReason::kDeviceUnavailable);
  EXPECT_EQ(status().granted_bytes, 2 * kGiB);
  release(held);
  EXPECT_EQ(status().granted_bytes, 0U);
}

using Leases = LedgerFixture;

TEST_F(Leases, EndAGrantThatHasNoProcess) {
  add();
  const Answer& held = ask(0, kGiB, {.ttl = 10s});
  pass(9s);
  ledger->renew(held.id(), std::nullopt, now);
  pass(9999ms);
  EXPECT_EQ(end_of(held), std::nullopt);
  pass(1ms);
  EXPECT_EQ(end_of(held), EndReason::kLeaseExpired);
  EXPECT_TRUE(ledger->next_deadline() == kNever);
}

TEST_F(Leases, OnlyFlagAGrantWhoseProcessLives) {
  add();
  const Answer& held = ask(1, kGiB, {.ttl = 10s});
  pass(1h);
  EXPECT_TRUE(current(held).overdue());
  EXPECT_EQ(status().granted_bytes, kGiB);
  ledger->renew(held.id(), 1min, now);
  EXPECT_FALSE(current(held).overdue());
  EXPECT_TRUE(ledger->next_deadline() == now + 1min);
}

TEST_F(Leases, AndGatesLoseNoTimeToAStall) {
  add();
  const Answer& held = ask(0, 70 * kGiB, {.gate_timeout = 3s, .ttl = 3s});
  const Answer& waiter = ask(2, 70 * kGiB, {}, 4s);
  pass(1s);
  now += 4s;
  act()->postpone_deadlines(4s);
  EXPECT_EQ(waiter.reason(), RefusalReason::kWaitElapsed);
  pass(1999ms);
  EXPECT_EQ(current(held).state, GrantState::kStarting);
  pass(1ms);
  EXPECT_EQ(end_of(held), EndReason::kLeaseExpired);
}

TEST_F(Leases, GetOneMoreTtlAfterARestart) {
  add();
  ask(0, kGiB, {.ttl = 10s});
  now += 1h;
  restart();
  EXPECT_TRUE(ledger->next_deadline() == now + 10s);
}

using RequestIds = LedgerFixture;

TEST_F(RequestIds, NeverGrantTwiceEvenThroughARestart) {
  add();
  const Request request{.request_id = "a"};
  const Answer& held = ask(1, kGiB, request);
  restart();
  EXPECT_EQ(ask(1, kGiB, request).id(), held.id());
  release(held);
  restart();
  EXPECT_EQ(ask(1, kGiB, request).reason(), RefusalReason::kGrantEnded);
}

TEST_F(RequestIds, BelongToOneUserAndOneSetOfParameters) {
  add();
  const Answer& held = ask(1, kGiB, {.request_id = "a", .fingerprint = 1});
  EXPECT_NE(ask(2, kGiB, {.owner = {7}, .request_id = "a"}).id(), held.id());
  EXPECT_TRUE(ask(1, 2 * kGiB, {.request_id = "a", .fingerprint = 2}).pending());
  EXPECT_EQ(last_status.error().code, ErrorCode::kInvalidArgument);
}

TEST_F(RequestIds, AreFreeAgainAfterARefusalOrAGrantThatNobodySaw) {
  add();
  const Request request{.request_id = "a"};
  EXPECT_TRUE(ask(1, 99 * kGiB, request).refusal);
  const Answer& unseen = ask(1, kGiB, request);
  act()->end(unseen.id(), {EndReason::kAbandoned});
  EXPECT_GT(ask(1, kGiB, request).id(), unseen.id());
}

TEST_F(RequestIds, OfTheBusiestUserAreForgottenFirst) {
  start({.request_ids = 3});
  add();
  release(ask(1, 1, {.owner = {7}, .request_id = "quiet"}));
  for (const char* id : {"a", "b", "c"}) {
    release(ask(1, 1, {.request_id = id}));
  }
  EXPECT_TRUE(ledger->requests().find(7, "quiet"));
  EXPECT_FALSE(ledger->requests().find(0, "a"));
  EXPECT_EQ(forgotten_ids, std::vector{*parse_grant_id("1-2")});
}

TEST_F(RequestIds, InUseAgainSurviveTheForgettingOfTheirEarlierGrant) {
  start({.request_ids_per_user = 1});
  add();
  ledger->restore(EndedGrant{GrantId{1}, 0, "a"});
  ledger->restore(
      Grant{.id = GrantId{2}, .request = {.request_id = "a"}, .bytes = 1, .devices = {{"0"}}});
  release(ask(1, 1));
  EXPECT_EQ(ask(1, 1, {.request_id = "a"}).id(), GrantId{2});
}

using Recovery = LedgerFixture;

TEST_F(Recovery, CountsEveryGrantAndKeepsItsLane) {
  add();
  const Answer& first = ask(1, kGiB);
  ask(2, 60 * kGiB);
  release(first);
  restart();
  EXPECT_EQ(ask(3, kGiB).reason(), RefusalReason::kDeviceUnavailable);
  sample();
  set_health(Health::kHealthy);
  EXPECT_EQ(ask(3, 30 * kGiB).reason(), RefusalReason::kInsufficientMemory);
  const Answer& next = ask(3, kGiB);
  EXPECT_EQ(format_grant_id(next.id()), "2-1");
  EXPECT_EQ(next.grant.value().devices[0].lane, 0U);
  EXPECT_EQ(ask(4, kGiB).grant.value().devices[0].lane, 2U);
}

}  // namespace
}  // namespace gpuadmit::core
