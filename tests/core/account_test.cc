// Measured use: whose each process is, overruns, orphans and held-back bytes.
#include "tests/core/support.h"

namespace gpuadmit::core {
namespace {

using Usage = LedgerFixture;

TEST_F(Usage, OfAStrangerIsChargedAndNamed) {
  add();
  sample({on_gpu(9, 70 * kGiB)});
  const Answer& answer = ask(1, 10 * kGiB);
  ASSERT_EQ(answer.reason(), RefusalReason::kInsufficientMemory);
  EXPECT_EQ(answer.refusal->devices.at(0).available_bytes, 6585227339U);
  EXPECT_EQ(
      describe(answer.refusal->devices),
      "  GPU 0  NVIDIA H100 80GB HBM3  76.1 GiB grantable (78.4 GiB less the driver's 2.3 GiB)\n"
      "    -  70.0 GiB  foreign   python (bob, pid 9)\n"
      "    =   6.1 GiB  available\n");
  EXPECT_TRUE(ask(1, 6585227340).refusal);
  EXPECT_TRUE(ask(1, 6585227339).grant);
}

TEST_F(Usage, LeavesEachNewcomerWhatItsOwnContextsAllow) {
  add();
  const auto most_with = [&](std::uint32_t processes) {
    return ask(1, 1, {.max_bytes = kMaxBytes, .processes = processes, .dry_run = true}).bytes();
  };
  EXPECT_EQ(most_with(1), kH100Grantable);
  EXPECT_EQ(most_with(3), kH100Grantable - 2 * kGiB);
  sample({on_gpu(9, 10 * kGiB)});
  EXPECT_EQ(most_with(3), kH100Grantable - 12 * kGiB);
  ask(2, 20 * kGiB);
  EXPECT_EQ(most_with(3), kH100Grantable - 33 * kGiB);
}

TEST_F(Usage, OfANeighbourOfAPartitionCountsOnlyAgainstWhatIsFree) {
  add(h100(), {.ownership = {40 * kGiB}});
  sample({on_gpu(9, 50 * kGiB)});
  EXPECT_EQ(status().foreign_bytes, 0U);
  EXPECT_TRUE(status().limited_by_free);
  EXPECT_TRUE(ask(1, 30 * kGiB).refusal);
  EXPECT_TRUE(ask(1, 20 * kGiB).grant);
}

TEST_F(Usage, OfTheHostCountsOnAUnifiedDevice) {
  add(gb10());
  ask(1, 60 * kGiB);
  act()->apply_sample("0", {ledger->begin_sample("0"), 24 * kGiB, {on_gpu(1, 61 * kGiB)}});
  EXPECT_EQ(status().kept_free_bytes, 130663886848U / 16);
  EXPECT_EQ(ask(2, 20 * kGiB).reason(), RefusalReason::kInsufficientMemory);
  EXPECT_TRUE(ask(2, 13 * kGiB).grant);
}

TEST_F(Usage, ThatIsUnknownCountsAsNotYetAllocated) {
  add();
  ask(1, 30 * kGiB);
  act()->apply_sample("0", {ledger->begin_sample("0"), kH100Visible - 30 * kGiB, {on_gpu(1, 0)}});
  EXPECT_TRUE(ask(2, 20 * kGiB).refusal);
  EXPECT_TRUE(ask(2, 16 * kGiB).grant);
}

TEST_F(Usage, BeyondAGrantIsAnOverrunThatIsReportedOnce) {
  add();
  const Answer& held = ask(1, 10 * kGiB, {.label = "llama"});
  sample({on_gpu(1, 15 * kGiB)});
  sample({on_gpu(1, 15 * kGiB)});
  EXPECT_EQ(status().overrun_bytes, 4123168608U);
  EXPECT_EQ(status().available_bytes, 65812826347U);
  ASSERT_EQ(news.size(), 1U);
  EXPECT_EQ(news[0].kind, UseKind::kOverrun);
  EXPECT_EQ(news[0].name, "llama");
  sample({on_gpu(1, kGiB)});
  EXPECT_EQ(current(held).devices[0].used_bytes, kGiB);
  EXPECT_EQ(current(held).devices[0].peak_bytes, 15 * kGiB);
}

TEST_F(Usage, CountsForTheNearestAncestorThatHolds) {
  add();
  const Answer& outer = ask(1, 10 * kGiB);
  const Answer& inner = ask(2, 10 * kGiB);
  sample({on_gpu(3, 3 * kGiB, {2, 1}), on_gpu(4, 4 * kGiB, {5, 1}), on_gpu(6, kGiB, {7})});
  EXPECT_EQ(current(inner).devices[0].used_bytes, 3 * kGiB);
  EXPECT_EQ(current(outer).devices[0].used_bytes, 4 * kGiB);
  EXPECT_EQ(status().foreign_bytes, kGiB);
}

TEST_F(Usage, StaysWithItsHolderWhenAncestryOrProcIsLost) {
  add();
  ask(1, 10 * kGiB);
  sample({on_gpu(3, kGiB, {2, 1})});
  sample({on_gpu(3, 2 * kGiB)});
  EXPECT_EQ(status().used_bytes, 2 * kGiB);
  sample({{.id = {3, 0}, .bytes = 3 * kGiB}});
  EXPECT_EQ(status().used_bytes, 3 * kGiB);
}

TEST_F(Usage, OfAReusedPidIsAStrangers) {
  add();
  ask(1, 10 * kGiB);
  sample({on_gpu(2, kGiB, {1})});
  sample({{.id = {2, 77}, .ancestors = {{1, 76}}, .bytes = kGiB}});
  EXPECT_EQ(status().foreign_bytes, kGiB);
}

TEST_F(Usage, OfTheAskerItselfIsCountedOnce) {
  add();
  sample({on_gpu(1, 60 * kGiB)});
  EXPECT_TRUE(ask(1, 60 * kGiB).grant);
  EXPECT_EQ(status().foreign_bytes, 0U);
  EXPECT_EQ(status().available_bytes, kH100Grantable - 61 * kGiB);
}

TEST_F(Usage, OfAnEarlierDescendantIsTheHoldersOnlyIfAdopted) {
  add();
  sample({on_gpu(2, 50 * kGiB, {1})});
  EXPECT_TRUE(ask(1, 50 * kGiB).refusal);
  EXPECT_TRUE(ask(1, kGiB).grant);
  sample({on_gpu(2, 50 * kGiB, {1})});
  EXPECT_EQ(status().foreign_bytes, 50 * kGiB);
  EXPECT_TRUE(ask(1, 50 * kGiB, {.adopt = true}).grant);
  EXPECT_EQ(status().used_bytes, 50 * kGiB);
}

TEST_F(Usage, ThatIsAdoptedDrawsTheGrantToTheDeviceWhereMostOfItIs) {
  add();
  add();
  add();
  ask(9, 40 * kGiB, {.devices = {"1"}});
  sample({on_gpu(1, 500 * kMiB)}, "0");
  sample({on_gpu(2, 20 * kGiB, {1})}, "1");
  EXPECT_EQ(ask(1, 50 * kGiB, {.adopt = true}).reason(), RefusalReason::kInsufficientMemory);
  EXPECT_EQ(ask(1, kGiB, {.adopt = true, .devices = {"2"}, .dry_run = true}).devices(), "2");
  EXPECT_EQ(ask(1, 20 * kGiB, {.adopt = true}).devices(), "1");
}

TEST_F(Usage, AtItsPeakOutlastsTheHoldersFirstGrant) {
  add();
  const Answer& first = ask(1, 10 * kGiB);
  const Answer& second = ask(1, 10 * kGiB);
  sample({on_gpu(1, 15 * kGiB)});
  sample({on_gpu(1, kGiB)});
  EXPECT_EQ(ledger->device("0")->first_grant_of(current(second).holder())->id, first.id());
  release(first);
  EXPECT_EQ(current(second).devices[0].peak_bytes, 15 * kGiB);
}

TEST_F(Usage, OfANearerHolderIsNotAdopted) {
  add();
  const Answer& inner = ask(2, 10 * kGiB);
  sample({on_gpu(3, 5 * kGiB, {2, 1})});
  EXPECT_EQ(ask(1, kGiB, {.adopt = true}).grant.value().devices[0].used_bytes, 0U);
  EXPECT_EQ(current(inner).devices[0].used_bytes, 5 * kGiB);
}

TEST_F(Usage, LeftBehindIsAnOrphansEvenUnderAPartition) {
  add(h100(), {.ownership = {40 * kGiB}});
  const Bytes idle = status().available_bytes;
  ask(1, 20 * kGiB);
  sample({on_gpu(2, 12 * kGiB, {1})});
  act()->process_exited(pid(1), now);
  sample({on_gpu(2, 12 * kGiB)});
  EXPECT_EQ(status().available_bytes, idle - 12 * kGiB);
  sample({on_gpu(2, 12 * kGiB), on_gpu(3, kGiB, {2})});
  EXPECT_EQ(status().orphan_bytes, 13 * kGiB);
  sample();
  EXPECT_EQ(status().available_bytes, idle);
}

TEST_F(Usage, LeftBehindDoesNotPassForThatOfTheHoldersNextGrant) {
  add();
  const Answer& first = ask(1, 4 * kGiB);
  sample({on_gpu(2, 50 * kGiB, {1})});
  release(first);
  const Answer& tight = ask(1, 40 * kGiB);
  EXPECT_FALSE(tight.grant);
  act()->cancel(tight.call_id);
  EXPECT_EQ(ask(1, 20 * kGiB).grant.value().devices[0].used_bytes, 0U);
  EXPECT_GT(status().unallocated_bytes, 21 * kGiB);
  sample({on_gpu(2, 50 * kGiB, {1})});
  EXPECT_EQ(status().orphan_bytes, 50 * kGiB);
  EXPECT_EQ(status().available_bytes, kH100Grantable - 71 * kGiB);
}

TEST_F(Usage, OfAProcessThatAsksAgainAndAgainKeepsToOneContext) {
  add();
  sample({on_gpu(1, kGiB)});
  for (int i = 0; i < 200; ++i) {
    release(ask(1, kMiB));
  }
  EXPECT_EQ(status().context_bytes, 0U);
  EXPECT_TRUE(wanted.empty());
}

TEST_F(Usage, FirstSeenAfterItsGrantEndedIsAnOrphans) {
  add();
  release(ask(1, 20 * kGiB));
  sample({on_gpu(2, 12 * kGiB, {1})});
  EXPECT_EQ(status().orphan_bytes, 12 * kGiB);
}

TEST_F(Usage, KeepsItsHolderThroughARestart) {
  add();
  ask(1, 20 * kGiB);
  const Answer& gone = ask(5, 20 * kGiB);
  sample({on_gpu(2, kGiB, {1}), on_gpu(6, 2 * kGiB, {5})});
  release(gone);
  restart();
  sample({on_gpu(2, kGiB), on_gpu(6, 2 * kGiB)});
  EXPECT_EQ(status().used_bytes, kGiB);
  EXPECT_EQ(status().orphan_bytes, 2 * kGiB);
}

TEST_F(Usage, OfAStrangerIsNewsWhenItComesMovesFarOrGoes) {
  add();
  for (const Bytes bytes : {kGiB, kGiB + kMiB, 2 * kGiB}) {
    sample({on_gpu(9, bytes)});
  }
  sample();
  ASSERT_EQ(news.size(), 3U);
  EXPECT_EQ(news[1].bytes, 2 * kGiB);
  EXPECT_EQ(news[2].bytes, 0U);
}

TEST_F(Usage, ThatIsAbsurdStopsGrantsAndNothingElse) {
  add();
  const Answer& held = ask(1, kGiB);
  act()->apply_sample("0", {ledger->begin_sample("0"),
                            kMaxBytes,
                            {on_gpu(1, kMaxBytes), on_gpu(8, kMaxBytes), on_gpu(9, 2)}});
  EXPECT_EQ(ask(2, 1).reason(), RefusalReason::kInsufficientMemory);
  EXPECT_EQ(end_of(held), std::nullopt);
}

using HeldBack = LedgerFixture;

TEST_F(HeldBack, BytesTriggerASampleRatherThanARefusal) {
  add();
  const Answer& held = ask(1, 60 * kGiB);
  sample({on_gpu(1, 60 * kGiB)});
  release(held);
  EXPECT_EQ(status().held_back_bytes, 60 * kGiB);
  const Answer& next = ask(2, 60 * kGiB);
  EXPECT_TRUE(next.pending());
  EXPECT_TRUE(wanted.contains("0"));
  sample();
  EXPECT_TRUE(next.grant);
}

TEST_F(HeldBack, BytesThatAreStillInUseBringARefusalAfterTheSample) {
  add();
  release(ask(1, 60 * kGiB));
  const Answer& next = ask(2, 60 * kGiB);
  sample({on_gpu(1, 60 * kGiB)});
  EXPECT_EQ(next.reason(), RefusalReason::kInsufficientMemory);
}

TEST_F(HeldBack, BytesOutlastASampleBegunBeforeTheChange) {
  add();
  const Answer& held = ask(1, 60 * kGiB);
  const std::uint64_t early = ledger->begin_sample("0");
  resize(held, kGiB);
  const Answer& next = ask(2, 60 * kGiB);
  wanted.clear();
  act()->apply_sample("0", {early});
  EXPECT_EQ(status().held_back_bytes, 59 * kGiB);
  EXPECT_TRUE(wanted.contains("0"));
  sample();
  EXPECT_TRUE(next.grant);
}

TEST_F(HeldBack, BytesAreNotLostToASampleThatWasOvertaken) {
  add();
  const Answer& held = ask(1, 60 * kGiB);
  const std::uint64_t early = ledger->begin_sample("0");
  release(held);
  sample({on_gpu(1, 60 * kGiB)});
  act()->apply_sample("0", {early});
  EXPECT_EQ(status().orphan_bytes, 60 * kGiB);
}

TEST_F(HeldBack, BytesDelayARangeOnlyBriefly) {
  add();
  release(ask(1, 60 * kGiB));
  const Answer& patient = ask(2, kGiB, {.max_bytes = 50 * kGiB});
  EXPECT_TRUE(patient.pending());
  sample();
  EXPECT_EQ(patient.bytes(), 50 * kGiB);

  release(patient);
  const Answer& hurried = ask(3, kGiB, {.max_bytes = 50 * kGiB});
  pass(kBetterAnswerTimeout);
  EXPECT_EQ(hurried.bytes(), kH100Grantable - 51 * kGiB);
}

TEST_F(HeldBack, BytesKeepNoCallPastItsDeadline) {
  add();
  const Answer& held = ask(1, 60 * kGiB);
  resize(held, kGiB);
  const Answer& waiter = ask(2, 60 * kGiB, {}, 1s);
  const Answer& hurried = ask(3, 60 * kGiB);
  const Answer& grown = resize(held, 60 * kGiB);
  pass(1s);
  EXPECT_EQ(waiter.reason(), RefusalReason::kWaitElapsed);
  EXPECT_TRUE(hurried.pending() && grown.pending());
  pass(kSampleTimeout - 1s);
  EXPECT_EQ(hurried.reason(), RefusalReason::kInsufficientMemory);
  EXPECT_EQ(grown.reason(), RefusalReason::kInsufficientMemory);
}

TEST_F(HeldBack, BytesDelayAGrowthRatherThanRefuseIt) {
  add();
  const Answer& held = ask(1, 60 * kGiB);
  resize(held, kGiB);
  const Answer& grown = resize(held, 60 * kGiB);
  EXPECT_TRUE(grown.pending());
  sample();
  EXPECT_EQ(grown.bytes(), 60 * kGiB);
}

}  // namespace
}  // namespace gpuadmit::core
