// Whose a GPU is, what use without a grant counts for, and shares of a GPU.
#include "core/schedule/resolve.h"
#include "tests/core/support.h"

namespace gpuadmit::core {
namespace {

class ForeignUse : public LedgerFixture {
 protected:
  static constexpr std::uint32_t kUid = 7;

  void SetUp() override {
    start({.default_quota_bytes = 20 * kGiB, .count_foreign = true});
    add();
    sample({of_user(5, 15 * kGiB)});
  }
  static GpuProcess of_user(std::uint32_t number, Bytes bytes,
                            const std::vector<std::uint32_t>& ancestors = {}) {
    GpuProcess process = on_gpu(number, bytes, ancestors);
    process.uid = kUid;
    return process;
  }
  Bytes most_for(std::uint32_t process, Request request = {.owner = {kUid}}) {
    request.max_bytes = kMaxBytes;
    request.dry_run = true;
    return ask(process, 1, request).bytes();
  }
};

TEST_F(ForeignUse, CountsAgainstItsOwnUsersQuotaOnlyIfTheConfigSaysSo) {
  EXPECT_EQ(most_for(1), 5 * kGiB);
  EXPECT_EQ(most_for(1, {.owner = {8}}), 20 * kGiB);
  EXPECT_TRUE(mentions(ask(1, 6 * kGiB, {.owner = {kUid}}).message(), "of it without a grant"));
  act()->set_limits({.default_quota_bytes = 20 * kGiB});
  EXPECT_EQ(most_for(1), 20 * kGiB);
}

TEST_F(ForeignUse, CountsOnEveryGpu) {
  add();
  sample({of_user(6, 3 * kGiB)}, "1");
  EXPECT_EQ(most_for(1), 2 * kGiB);
}

TEST_F(ForeignUse, KeepsItsUserWaitingUntilItIsGoneAndNobodyElse) {
  const Answer& own = wait(1, 18 * kGiB, {.owner = {kUid}});
  EXPECT_EQ(ledger->state_of(ledger->queue().begin()->second), WaiterState::kNotHolding);
  sample({of_user(5, 2 * kGiB)});
  EXPECT_TRUE(own.grant);
}

TEST_F(ForeignUse, IsNotCountedTwiceWhenAGrantAdoptsIt) {
  sample({of_user(6, 15 * kGiB, {4}), of_user(7, 2 * kGiB)});
  const Request adopting{.owner = {kUid}, .adopt = true};
  EXPECT_EQ(most_for(4), 3 * kGiB);
  EXPECT_EQ(most_for(6), 18 * kGiB);
  EXPECT_EQ(most_for(4, adopting), 18 * kGiB);
  EXPECT_TRUE(ask(4, 16 * kGiB, adopting).grant);
  EXPECT_EQ(most_for(1), 2 * kGiB);
}

TEST_F(ForeignUse, IsNotCountedTwiceWhenAGrantAdoptsItOnSeveralGpus) {
  add();
  sample({of_user(5, 8 * kGiB)});
  sample({of_user(5, 8 * kGiB)}, "1");
  EXPECT_EQ(most_for(5, {.owner = {kUid}, .adopt = true, .gpu_count = 2}), 10 * kGiB);
}

TEST_F(ForeignUse, IncludesWhatAnEndedGrantLeavesBehind) {
  const Answer& held = ask(5, 16 * kGiB, {.owner = {kUid}});
  release(held);
  sample({of_user(5, 15 * kGiB)});
  EXPECT_EQ(most_for(1), 5 * kGiB);
}

class DeviceUsers : public LedgerFixture {
 protected:
  void SetUp() override {
    add();
    add();
    act()->set_users("0", vision_);
  }
  void reserve_second() { act()->set_users("1", vision_); }

 private:
  Users vision_{{"alice", "@vision"}, {1001}, {50}};
};

TEST_F(DeviceUsers, MayHaveTheirGpuByNameOrByGroupAndOthersGoElsewhere) {
  EXPECT_EQ(ask(1, kGiB, {.owner = {.uid = 1001}, .devices = {"0"}}).devices(), "0");
  EXPECT_EQ(ask(2, kGiB, {.owner = {.uid = 7, .groups = {9, 50}}, .devices = {"0"}}).devices(),
            "0");
  EXPECT_EQ(ask(3, 60 * kGiB, {.owner = {.uid = 7, .groups = {9}}}).devices(), "1");
  EXPECT_EQ(ask(4, 60 * kGiB, {.owner = {.uid = 7}}).reason(), RefusalReason::kInsufficientMemory);
}

TEST_F(DeviceUsers, AreNamedToAnotherWhoAsksForIt) {
  const Answer& other = wait(1, kGiB, {.owner = {7}, .devices = {"0"}});
  EXPECT_FALSE(other.refusal.value().waiting_can_help);
  EXPECT_TRUE(mentions(other.message(), "is only for alice, @vision"));
  EXPECT_FALSE(wait(1, kGiB, {.owner = {7}, .gpu_count = 2}).refusal.value().waiting_can_help);
}

TEST_F(DeviceUsers, AreNotHeldBackByAWaiterThatMayNotHaveIt) {
  ask(1, 60 * kGiB, {.owner = {7}});
  wait(2, 70 * kGiB, {.owner = {7}});
  EXPECT_EQ(ask(3, 70 * kGiB, {.owner = {1001}}).devices(), "0");
}

TEST_F(DeviceUsers, EndNoGrantWhenTheyChangeButDismissAWaiterLeftWithoutAGpu) {
  const Answer& held = ask(1, 60 * kGiB, {.owner = {7}});
  const Answer& waiter = wait(2, 60 * kGiB, {.owner = {7}});
  reserve_second();
  EXPECT_FALSE(end_of(held));
  EXPECT_EQ(waiter.reason(), RefusalReason::kNeverFits);
  EXPECT_TRUE(resize(held, 61 * kGiB).refusal);
  EXPECT_TRUE(resize(held, kGiB).grant);
}

TEST_F(DeviceUsers, LetAWaiterInWhenTheyGo) {
  ask(1, 60 * kGiB, {.owner = {7}});
  const Answer& waiter = wait(2, 60 * kGiB, {.owner = {7}});
  act()->set_users("0", {});
  EXPECT_EQ(waiter.devices(), "0");
}

class SharesOfAGpu : public LedgerFixture {
 protected:
  [[nodiscard]] Bytes share(std::uint32_t ppm, const Request& request = {}) const {
    return *size_of_share(ledger->devices(), request, ppm);
  }
  // Whether so many fit together on the one GPU, and leave next to nothing.
  bool fill(std::uint32_t count, const Request& request = {}) {
    bool all_fit = true;
    for (std::uint32_t i = 1; i <= count; ++i) {
      all_fit = ask(i, share(kWholeShare / count, request), request).grant && all_fit;
    }
    const bool is_full = status().available_bytes < kMiB;
    act()->revoke("0", {});
    sample();
    return all_fit && is_full;
  }
};

TEST_F(SharesOfAGpu, FitTogetherWithTheirContexts) {
  for (const DiscoveredDevice& device : {h100(), t4(), gb10()}) {
    start();
    records.clear();
    add(device);
    for (const std::uint32_t count : {1U, 2U, 3U, 7U}) {
      EXPECT_TRUE(fill(count)) << count << " on " << device.model_name.value();
      EXPECT_TRUE(fill(count, {.processes = 2})) << count << " on " << device.model_name.value();
    }
  }
}

TEST_F(SharesOfAGpu, AreAllThatIsGrantableAtMostWhateverIsHeld) {
  add();
  ask(1, 10 * kGiB);
  EXPECT_EQ(share(kWholeShare), kH100Grantable);
}

TEST_F(SharesOfAGpu, AreOfTheLargestGpusThatSuit) {
  add(t4());
  add();
  const Bytes small = records[0]->resource_profile.grantable_bytes;
  EXPECT_EQ(share(kWholeShare), kH100Grantable);
  EXPECT_EQ(share(kWholeShare, {.devices = {"0"}}), small);
  EXPECT_EQ(share(kWholeShare, {.gpu_count = 2}), small);
  act()->set_users("1", {{"alice"}, {1001}});
  EXPECT_EQ(share(kWholeShare), small);
  EXPECT_EQ(wait(1, share(kWholeShare, {.gpu_count = 2}), {.gpu_count = 2}).reason(),
            RefusalReason::kNeverFits);
}

TEST_F(SharesOfAGpu, RuleOutNoGpuOfTheSameModel) {
  DiscoveredDevice smaller = h100();
  smaller.cuda_total_bytes = kH100Visible - 300 * kMiB;
  add();
  add(smaller);
  EXPECT_TRUE(ask(1, share(kWholeShare)).grant && ask(2, share(kWholeShare)).grant);
}

TEST_F(SharesOfAGpu, ThatOnlyHoldTheirContextsSayWhatWouldDo) {
  add();
  EXPECT_TRUE(mentions(error_of(size_of_share(ledger->devices(), {}, 10'000)), "write 2% or more"));
  EXPECT_GT(share(20'000), 0);
  EXPECT_FALSE(mentions(error_of(size_of_share(ledger->devices(), {.processes = 100}, kWholeShare)),
                        "write"));
}

TEST(ParseShare, GivesMillionths) {
  EXPECT_EQ(*parse_share("50%"), 500'000);
  EXPECT_EQ(*parse_share(" 12.5% "), 125'000);
  EXPECT_EQ(*parse_share("100%"), kWholeShare);
  EXPECT_EQ(*parse_share("0.0001%"), 1);
}

TEST(ParseShare, SaysWhatToWrite) {
  for (const char* text : {"0%", "0.0%", "0.00001%"}) {
    EXPECT_TRUE(mentions(error_of(parse_share(text)), "above 0%"));
  }
  for (const char* text : {"150%", "100.0001%", "429497%"}) {
    EXPECT_TRUE(mentions(error_of(parse_share(text)), "at most 100%"));
  }
  for (const char* text : {"", "%", "50", "50%%", "1.2.3%", "half"}) {
    EXPECT_TRUE(mentions(error_of(parse_share(text)), "like 50%"));
  }
  for (const char* text : {"-5%", "1e2%", "99999999999999999999999999999999999999999%"}) {
    EXPECT_FALSE(parse_share(text)) << text;
  }
}

TEST(ParseWaiterId, ReadsWhatIsShown) {
  const Arrival arrival{std::uint64_t{3} << kCounterBits | 17U};
  EXPECT_EQ(format_waiter_id(arrival), "w3-17");
  EXPECT_EQ(*parse_waiter_id("w3-17"), arrival);
  EXPECT_EQ(*parse_waiter_id(" W3-17 "), arrival);
}

TEST(ParseWaiterId, TellsAGrantsIdFromNonsense) {
  EXPECT_TRUE(mentions(error_of(parse_waiter_id("3-17")), "use `gpuadmit recall`"));
  for (const char* text : {"", "w", "w3", "ww3-17", "w3-", "w-3-17"}) {
    EXPECT_TRUE(error_of(parse_waiter_id(text)).ends_with("looks like w3-17")) << text;
  }
}

}  // namespace
}  // namespace gpuadmit::core
