// What the plugin offers of a GPU, for each status of the daemon.
#include "client/kubernetes/offers.h"

#include <gtest/gtest.h>

namespace gpuadmit::kubernetes {
namespace {

using namespace std::chrono_literals;

class Offering : public testing::Test {
 protected:
  Offering() {
    record_.set_uuid("GPU-A");
    status_.set_caller_is_admin(true);
    gpu().set_uuid("GPU-A");
    gpu().set_health(v1::DeviceStatus::HEALTHY);
    gpu().set_grantable_bytes(70 * kGiB + 5);
    gpu().set_driver_fixed_bytes(kGiB);
    gpu().set_free_attempts(8);
    gpu().set_free_streams(9);
  }

  v1::DeviceStatus& gpu() {
    return status_.devices().empty() ? *status_.add_devices() : *status_.mutable_devices(0);
  }
  // The capacity, or why there is none.
  std::string offered_at(Duration time, const char* capacity = "memory") {
    const Offer offer = offers_.update(status_, {record_}, Clock::time_point() + time).at(0);
    return offer.published ? offer.published->capacity().at(capacity).value() : offer.why_withdrawn;
  }

  GpuRecord record_;
  v1::GetStatusResponse status_;
  Offers offers_{10s};
};

TEST_F(Offering, AnIdleGpuHasRoomForOneContextAndAllThatIsGrantable) {
  EXPECT_EQ(bytes_for_claims(gpu()), 71 * kGiB);
}

TEST_F(Offering, ClaimsChangeNothing) {
  gpu().set_granted_bytes(18 * kGiB);
  gpu().set_context_bytes(kGiB);
  gpu().set_pod_bytes(20 * kGiB);
  gpu().set_pod_grants(2);
  gpu().set_free_attempts(6);
  EXPECT_EQ(bytes_for_claims(gpu()), 71 * kGiB);
  EXPECT_EQ(offered_at(0s, "grants"), "8");
}

TEST_F(Offering, TheHostsOwnUseComesOff) {
  gpu().set_granted_bytes(10 * kGiB);
  gpu().set_overrun_bytes(kGiB);
  gpu().set_orphan_bytes(2 * kGiB);
  gpu().set_foreign_bytes(4 * kGiB + 6);
  EXPECT_EQ(bytes_for_claims(gpu()), 53 * kGiB - kMiB);
}

TEST_F(Offering, AWaiterOrTheDeviceRuleLeavesTheClaimsAndWhatANewcomerCouldHave) {
  gpu().set_granted_bytes(9 * kGiB);
  gpu().set_pod_bytes(10 * kGiB);
  gpu().set_blocked_bytes(1);
  EXPECT_EQ(bytes_for_claims(gpu()), 10 * kGiB);
  gpu().set_blocked_bytes(0);
  gpu().set_limited_by_free(true);
  gpu().set_available_bytes(4 * kGiB);
  EXPECT_EQ(bytes_for_claims(gpu()), 15 * kGiB);
}

TEST_F(Offering, ItFallsAtOnceAndRisesToTheLeastOfAWholeDelay) {
  const auto with_foreign = [&](Bytes gib, Duration time) {
    gpu().set_foreign_bytes(gib * kGiB);
    return offered_at(time);
  };
  EXPECT_EQ(with_foreign(0, 0s), "72704Mi");
  EXPECT_EQ(with_foreign(61, 1s), "10240Mi");
  EXPECT_EQ(with_foreign(0, 2s), "10240Mi");
  EXPECT_EQ(with_foreign(51, 5s), "10240Mi");
  EXPECT_EQ(with_foreign(0, 11s), "10240Mi");
  EXPECT_EQ(with_foreign(0, 12s), "20480Mi");
  EXPECT_EQ(with_foreign(0, 13s), "20480Mi");
  EXPECT_EQ(with_foreign(0, 23s), "72704Mi");
}

TEST_F(Offering, AContextThatIsOnlyHeldBackCausesNoDip) {
  EXPECT_EQ(offered_at(0s), "72704Mi");
  gpu().set_context_bytes(kGiB);
  gpu().set_held_back_bytes(9 * kGiB);
  EXPECT_EQ(offered_at(1s), "72704Mi");
}

TEST_F(Offering, AGpuThatIsNotHealthyIsWithdrawnUntilItHasBeenSoForTheDelay) {
  gpu().set_health(v1::DeviceStatus::FAULTED);
  gpu().set_cause("Xid 79");
  EXPECT_EQ(offered_at(0s), "faulted: Xid 79");
  gpu().set_health(v1::DeviceStatus::HEALTHY);
  gpu().clear_cause();
  EXPECT_EQ(offered_at(1s), "faulted: Xid 79");
  EXPECT_EQ(offered_at(11s), "72704Mi");
}

TEST_F(Offering, SoIsOneThatIsKeptForOtherUsers) {
  gpu().add_users("alice");
  EXPECT_TRUE(offered_at(0s).starts_with("the daemon's config keeps it"));
  gpu().add_users("kubernetes");
  offered_at(1s);
  EXPECT_EQ(offered_at(11s), "72704Mi");
}

TEST_F(Offering, SoIsOneThatCouldGrantNothing) {
  gpu().set_foreign_bytes(80 * kGiB);
  EXPECT_TRUE(offered_at(0s).starts_with("the host's own jobs"));
  status_.set_store_problem("disk full");
  EXPECT_TRUE(offered_at(1s).ends_with("disk full"));
  status_.set_caller_is_admin(false);
  EXPECT_TRUE(offered_at(2s).ends_with("hostPID"));
}

TEST(Pools, TheLongestNodeNameStillGivesAValidName) {
  const std::string node = std::string(199, 'a') + "." + std::string(53, 'b');
  EXPECT_EQ(pool_name(node, "gpu-a"), std::string(199, 'a') + "/gpu-a");
}

}  // namespace
}  // namespace gpuadmit::kubernetes
