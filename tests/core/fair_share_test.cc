// Who goes first within a priority, by what each user has been granted lately.
#include "tests/core/support.h"

namespace gpuadmit::core {
namespace {

constexpr std::uint32_t kAlice = 1001;
constexpr std::uint32_t kBob = 1002;
constexpr std::uint32_t kCarol = 1003;
using Uids = std::vector<std::uint32_t>;

TEST(FairShareSums, HalveEachWeek) {
  FairShare shares;
  const Instant began(1h);
  shares.restore(kAlice, 1000, began);
  EXPECT_NEAR(shares.granted_lately(kAlice, began + kShareHalfLife), 500, 1e-6);
  EXPECT_NEAR(shares.granted_lately(kAlice, began + 3 * kShareHalfLife), 125, 1e-6);
  EXPECT_EQ(shares.granted_lately(kBob, began), 0);
}

TEST(FairShareSums, DoNotDependOnHowOftenTheyAreBroughtUpToDate) {
  FairShare shares;
  Instant now(1h);
  shares.add(kAlice, 2 * kGiB);
  shares.add(kBob, 2 * kGiB);
  shares.advance(now);
  EXPECT_NEAR(shares.granted_lately(kAlice, now + 10s), 20, 1e-3);
  for (int hour = 0; hour < 1000; ++hour) {
    shares.add(kBob, 0);
    shares.advance(now += 1h);
  }
  EXPECT_NEAR(shares.granted_lately(kAlice, now), shares.granted_lately(kBob, now), 1e-3);
}

TEST(FairShareSums, ForgetOnlyUsersWhoHoldNothingAndHaveFaded) {
  FairShare shares;
  const Instant began(1h);
  shares.restore(kAlice, 1, began);
  shares.add(kBob, 1);
  shares.advance(began);
  EXPECT_EQ(shares.all(began).size(), 2);
  const auto left = shares.all(began + 20 * kShareHalfLife);
  ASSERT_EQ(left.size(), 1);
  EXPECT_EQ(left.front().first, kBob);
}

// One H100, which a job of 60 GiB has to itself.
class FairQueue : public LedgerFixture {
 protected:
  static constexpr Bytes kJob = 60 * kGiB;

  void SetUp() override {
    start({.waiters_per_user = 1000, .fair_share = true});
    add();
  }
  Answer& job(std::uint32_t uid, Bytes bytes = kJob, Request request = {}) {
    request.owner.uid = uid;
    request.request_id = cat(++last_pid_);
    return wait(last_pid_, bytes, std::move(request), kForever);
  }
  void finish(const Answer& held) {
    release(held);
    for (const auto& device : ledger->devices()) {
      sample({}, device->id);
    }
  }
  void hold_for(std::uint32_t uid, Duration time) {
    const Answer& held = job(uid);
    pass(time);
    finish(held);
  }
  // Ends the one grant so many times, and gives the user of each that follows.
  Uids next_users(int count) {
    Uids users;
    for (int i = 0; i < count; ++i) {
      act()->end(ledger->grants().begin()->first, {});
      sample();
      users.push_back(ledger->grants().at(ledger->grants().begin()->first).request.owner.uid);
    }
    return users;
  }
  // One user after another, each with no history, is granted while the GPU's last holder ends.
  void let_newcomers_in(std::uint32_t count) {
    for (std::uint32_t i = 0; i < count; ++i) {
      job(++last_newcomer_);
      ASSERT_EQ(next_users(1), Uids{last_newcomer_});
    }
  }
  std::uint32_t newcomer() { return ++last_newcomer_; }
  double granted_lately(std::uint32_t uid) { return ledger->shares().granted_lately(uid, now); }

 private:
  std::uint32_t last_pid_ = 0;
  std::uint32_t last_newcomer_ = 5000;
};

TEST_F(FairQueue, CountsAGrantForItsSizeOnAllGpusAndAMinuteMore) {
  add();
  const Answer& held = job(kAlice, 10 * kGiB, {.gpu_count = 2});
  EXPECT_EQ(granted_lately(kAlice), 20 * 60);
  pass(10s);
  resize(held, kGiB);
  pass(10s);
  finish(held);
  pass(10s);
  EXPECT_NEAR(granted_lately(kAlice), 20 * 70 + 2 * 10, 0.1);
}

TEST_F(FairQueue, CountsTheFirstMinuteInFullAfterALongAbsence) {
  hold_for(kAlice, 0s);
  pass(kShareHalfLife);
  job(kAlice);
  EXPECT_NEAR(granted_lately(kAlice), 1800 + 3600, 1e-6);
}

TEST_F(FairQueue, ServesFirstWhoWasGrantedLeast) {
  hold_for(kAlice, 3h);
  hold_for(kBob, 2h);
  hold_for(kCarol, 1h);
  job(newcomer());
  for (const std::uint32_t uid : {kAlice, kCarol, kBob}) {
    job(uid);
  }
  EXPECT_EQ(next_users(3), (Uids{kCarol, kBob, kAlice}));
}

TEST_F(FairQueue, ForgivesWhatWasGrantedLongAgo) {
  hold_for(kAlice, 3h);
  pass(2 * kShareHalfLife);
  hold_for(kBob, 1h);
  job(newcomer());
  job(kBob);
  job(kAlice);
  EXPECT_EQ(next_users(2), (Uids{kAlice, kBob}));
}

TEST_F(FairQueue, LetsEqualUsersTakeTurnsEvenIfNoTimePasses) {
  job(newcomer());
  for (const std::uint32_t uid : {kAlice, kAlice, kAlice, kBob, kBob, kBob}) {
    job(uid);
  }
  EXPECT_EQ(next_users(6), (Uids{kAlice, kBob, kAlice, kBob, kAlice, kBob}));
}

TEST_F(FairQueue, StillPutsPriorityFirst) {
  hold_for(kAlice, 24h);
  job(kCarol);
  job(kBob);
  job(kAlice, kJob, {.priority = 1});
  EXPECT_EQ(next_users(2), (Uids{kAlice, kBob}));
}

TEST_F(FairQueue, KeepsOneUsersRequestsInTheirOrder) {
  const Answer& first = job(kAlice, 40 * kGiB);
  const Answer& large = job(kAlice, 70 * kGiB);
  pass(10min);
  const Answer& small = job(kAlice, 20 * kGiB);
  EXPECT_TRUE(small.pending());
  finish(first);
  EXPECT_TRUE(large.grant && small.pending());
}

TEST_F(FairQueue, StartsFiveJobsAmongTheNextTenBehindFiveHundred) {
  job(newcomer());
  for (int i = 0; i < 505; ++i) {
    job(i < 500 ? kAlice : kBob);
  }
  EXPECT_EQ(std::ranges::count(next_users(10), kBob), 5);
}

TEST_F(FairQueue, ReordersAsAUserGoesOnHolding) {
  hold_for(kBob, 1h);
  job(kAlice);
  job(kAlice);
  job(kBob);
  EXPECT_EQ(ledger->queue().begin()->second.request.owner.uid, kAlice);
  pass(20min);
  pass(45min);
  EXPECT_EQ(ledger->queue().begin()->second.request.owner.uid, kBob);
}

TEST_F(FairQueue, ComparesAnArrivalWithWhatALoneWaitersUserHasHadByThen) {
  act()->set_limits({.hold = kForever, .fair_share = true});
  hold_for(kBob, 1h);
  job(kAlice, 40 * kGiB);
  job(kAlice, 70 * kGiB);
  pass(24h);
  EXPECT_TRUE(ask(99, 20 * kGiB, {.owner = {kBob}}).grant);
}

TEST_F(FairQueue, CountsNothingForAWaitThatIsOver) {
  job(kCarol);
  wait(99, kJob, {.owner = {kAlice}}, 1s);
  pass(1s);
  job(kAlice);
  job(kBob);
  EXPECT_EQ(ledger->queue().begin()->second.request.owner.uid, kAlice);
}

TEST_F(FairQueue, GoesByArrivalWhileItIsOffAndCountsAllTheSame) {
  act()->set_limits({});
  job(kAlice);
  job(kAlice);
  job(kBob);
  const auto first = [&] { return ledger->queue().begin()->second.request.owner.uid; };
  EXPECT_EQ(first(), kAlice);
  act()->set_limits({.fair_share = true});
  EXPECT_EQ(first(), kBob);
  act()->set_limits({});
  EXPECT_EQ(first(), kAlice);
}

TEST_F(FairQueue, MovesOneWaiterOfAUserToTheFrontAfterSoManyOvertakes) {
  job(kAlice);
  pass(24h);
  job(kAlice);
  job(kAlice);
  let_newcomers_in(kMostOvertaken);
  const std::uint32_t next = newcomer();
  job(next);
  EXPECT_EQ(next_users(2), (Uids{kAlice, next}));
  let_newcomers_in(kMostOvertaken - 1);
  job(newcomer());
  EXPECT_EQ(next_users(1), Uids{kAlice});
}

TEST_F(FairQueue, LeavesTheGapsOpenBesideAWaiterAtTheFront) {
  job(kAlice);
  const Answer& hers = job(kAlice);
  let_newcomers_in(kMostOvertaken);
  EXPECT_TRUE(job(kBob, 10 * kGiB).grant);
  next_users(1);
  EXPECT_TRUE(hers.grant);
}

TEST_F(FairQueue, KeepsAWaiterAtTheFrontThroughARestart) {
  job(kAlice);
  job(kAlice);
  let_newcomers_in(kMostOvertaken);
  job(newcomer());
  restart();
  ledger->shares().restore(kAlice, 1e6, now);
  act()->set_limits({.fair_share = true});
  EXPECT_EQ(ledger->queue().begin()->second.request.owner.uid, kAlice);
}

TEST_F(FairQueue, CountsNoGrantOnAGpuThatTheWaiterCannotUse) {
  add();
  job(kAlice, kJob, {.devices = {"0"}});
  job(kAlice, kJob, {.devices = {"0"}});
  finish(job(kBob, kJob, {.devices = {"1"}}));
  EXPECT_EQ(ledger->queue().begin()->second.overtaken, 0);
}

// Her own small jobs do not overtake Alice, but they bring each newcomer to the front.
TEST_F(FairQueue, StarvesNobodyBehindEverNewWaitersAtTheFront) {
  hold_for(kAlice, 24h);
  const Answer* running = &job(newcomer());
  const Answer& hers = job(kAlice);
  for (std::uint32_t round = 0; round <= kMostOvertaken && hers.pending(); ++round) {
    const Answer& next = job(newcomer());
    for (std::uint32_t i = 0; i < kMostOvertaken; ++i) {
      finish(job(kAlice, kGiB));
    }
    finish(*std::exchange(running, &next));
  }
  EXPECT_TRUE(hers.grant);
}

}  // namespace
}  // namespace gpuadmit::core
