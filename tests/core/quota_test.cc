// What one user may take from the others.
#include "tests/core/support.h"

namespace gpuadmit::core {
namespace {

using Quotas = LedgerFixture;

TEST_F(Quotas, CountAUsersGrantsOverAllGpus) {
  start({.default_quota_bytes = 10 * kGiB, .quota_bytes = {{7, 20 * kGiB}}});
  add();
  add();
  const Answer& held = ask(1, 3 * kGiB, {.gpu_count = 2});
  EXPECT_TRUE(ask(2, 5 * kGiB).refusal.value().waiting_can_help);
  EXPECT_EQ(wait(2, 11 * kGiB).reason(), RefusalReason::kQuota);
  EXPECT_EQ(resize(held, 5 * kGiB + 1).reason(), RefusalReason::kQuota);
  EXPECT_EQ(ask(2, 1, {.max_bytes = kMaxBytes}).bytes(), 4 * kGiB);
  EXPECT_EQ(ask(3, 1, {.owner = {7}, .max_bytes = kMaxBytes}).bytes(), 20 * kGiB);
}

TEST_F(Quotas, BoundTheNumberOfGrantsWithoutHidingWhatNeverFits) {
  start({.grants = 2, .grants_per_user = 1});
  add();
  ask(1, kGiB);
  EXPECT_EQ(ask(2, kGiB).reason(), RefusalReason::kQuota);
  EXPECT_TRUE(ask(2, kGiB, {.owner = {7}}).grant);
  EXPECT_EQ(ask(3, kGiB, {.owner = {8}}).reason(), RefusalReason::kQuota);
  EXPECT_EQ(wait(3, 99 * kGiB, {.owner = {8}}).reason(), RefusalReason::kNeverFits);
}

TEST_F(Quotas, CountFurtherContexts) {
  start({.default_quota_bytes = 4 * kGiB});
  add();
  const Answer& greedy = wait(1, kMiB, {.processes = 77});
  EXPECT_EQ(greedy.reason(), RefusalReason::kQuota);
  EXPECT_FALSE(greedy.refusal.value().waiting_can_help);
  EXPECT_EQ(ask(1, 1, {.max_bytes = kMaxBytes, .processes = 3}).bytes(), 2 * kGiB);
}

TEST_F(Quotas, CountEachHolderAsAtLeastOneContext) {
  start({.default_quota_bytes = 2 * kGiB});
  add();
  const Answer& first = ask(1, kMiB);
  EXPECT_TRUE(ask(0, kMiB, {.ttl = 1h}).grant);
  const Answer& third = wait(3, kMiB);
  EXPECT_TRUE(third.pending());
  EXPECT_TRUE(resize(first, kGiB).grant);
  EXPECT_EQ(resize(first, kGiB + 1).reason(), RefusalReason::kQuota);
  release(first);
  EXPECT_TRUE(third.grant);
}

TEST_F(Quotas, OnTheNumberOfGrantsSayWhoseLimitItIs) {
  start({.grants = 2, .grants_per_user = 1});
  add();
  const Request alices{.owner = {7, "alice"}};
  ask(1, kGiB, alices);
  EXPECT_TRUE(mentions(ask(2, kGiB, alices).message(), "alice has the limit of 1"));
  ask(2, kGiB);
  EXPECT_TRUE(mentions(ask(3, kGiB, {.owner = {8}}).message(), "daemon has its limit of 2"));
}

TEST_F(Quotas, BelowOneContextGrantNothingAndSayWhy) {
  start({.default_quota_bytes = 512 * kMiB});
  add();
  EXPECT_TRUE(mentions(wait(1, kMiB).message(), "a holder counts as at least 1.0 GiB"));
}

TEST_F(Quotas, SmallerThanADeviceLeaveHalfItsAttemptsAndStreams) {
  start({.quota_bytes = {{0, kGiB}, {7, kH100Grantable}}});
  add();
  EXPECT_EQ(wait(1, kMiB, {.streams = 65}).reason(), RefusalReason::kQuota);
  for (int i = 1; i <= 64; ++i) {
    EXPECT_EQ(ask(1, kMiB).grant.has_value(), i <= 32);
  }
  EXPECT_TRUE(ask(2, kMiB, {.owner = {7}, .streams = 96}).grant);
}

TEST_F(Quotas, ThatAreSwappedEndNoGrantAndServeWhoNowFits) {
  start({.default_quota_bytes = 10 * kGiB});
  add();
  const Answer& held = ask(1, 8 * kGiB);
  const Answer& next = wait(2, 8 * kGiB);
  act()->set_limits({.default_quota_bytes = 16 * kGiB});
  EXPECT_TRUE(next.grant);
  act()->set_limits({.default_quota_bytes = kGiB});
  EXPECT_EQ(end_of(held), std::nullopt);
  EXPECT_EQ(ask(3, kGiB).reason(), RefusalReason::kQuota);
}

}  // namespace
}  // namespace gpuadmit::core
