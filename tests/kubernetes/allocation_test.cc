// How the plugin reads a claim, as the API server writes it.
#include "client/kubernetes/allocation.h"

#include <gtest/gtest.h>

namespace gpuadmit::kubernetes {
namespace {

Claim claim_of(const std::vector<std::string>& sizes, const std::string& config = "") {
  std::vector<std::string> results;
  for (const std::string& size : sizes) {
    const std::size_t rank = results.size();
    results.push_back(cat(R"({"driver": "gpuadmit", "request": "r)", rank,
                          R"(/large", "device": "gpu-)", rank % 2, R"(", "pool": "n/gpu-)",
                          rank % 2, R"(", "consumedCapacity": {"memory": ")", size, R"("}})"));
  }
  return *from_json<Claim>(cat(R"({"status": {"reservedFor": [{"resource": "pods", "uid": "p"}],)",
                               R"("allocation": {"devices": {"results": [)", join(results, ","),
                               R"(], "config": [)", config, "]}}}}"));
}

std::string config_of(const std::string& parameters,
                      const std::string& more = R"("source": "FromClaim")") {
  return cat("{", more, R"(, "opaque": {"driver": "gpuadmit", "parameters": )", parameters, "}}");
}

Result<ClaimRecord> record_of(const Claim& claim) {
  std::vector<GpuRecord> gpus(2);
  for (std::size_t rank = 0; rank < gpus.size(); ++rank) {
    gpus[rank].set_uuid(cat("GPU-", rank));
    gpus[rank].mutable_resource_profile()->mutable_terms()->set_driver_fixed_bytes(kGiB);
  }
  ClaimRecord record;
  GPUADMIT_TRY(read_allocation(claim, gpus, record));
  return record;
}

testing::AssertionResult says(const Claim& claim, const std::string& part) {
  const Result<ClaimRecord> record = record_of(claim);
  const std::string said = record ? "nothing" : record.error().message;
  return testing::AssertionResult(said.find(part) != std::string::npos) << "it says " << said;
}

TEST(Quantities, EachFormOfAWholeNumberIsRead) {
  EXPECT_EQ(parse_quantity("7"), 7);
  EXPECT_EQ(parse_quantity("1k"), 1000);
  EXPECT_EQ(parse_quantity("3Ki"), 3072);
  EXPECT_EQ(parse_quantity("10Gi"), 10 * kGiB);
  EXPECT_EQ(parse_quantity("12e6"), 12'000'000);
  EXPECT_EQ(parse_quantity("99Ei"), kMaxBytes);
  for (const char* text : {"", "Gi", "1.5Gi", "100m", "-1", "1GiB", "1e", "1e-3", "1ki"}) {
    EXPECT_EQ(parse_quantity(text), std::nullopt) << text;
  }
}

TEST(Allocation, AGrantIsTheSizeLessItsContexts) {
  const std::string second =
      config_of(R"({"processes": 3})", R"("source": "FromClaim", "requests": ["r1"])");
  const ClaimRecord record = *record_of(claim_of({"10Gi", "10Gi"}, second));
  EXPECT_EQ(record.parts(0).bytes(), 9 * kGiB);
  EXPECT_EQ(record.parts(1).bytes(), 7 * kGiB);
  EXPECT_EQ(record.parts(1).request(), "r1");
  EXPECT_EQ(record.parts(1).uuid(), "GPU-1");
  EXPECT_FALSE(record.enforce());
}

TEST(Allocation, TheClaimsParametersOverrideTheClasses) {
  const std::string by_class = config_of(R"({"enforce": true})", R"("source": "FromClass")");
  EXPECT_TRUE(record_of(claim_of({"2Gi"}, by_class))->enforce());
  EXPECT_FALSE(
      record_of(claim_of({"2Gi"}, config_of(R"({"enforce": false})") + "," + by_class))->enforce());
}

TEST(Allocation, EachMistakeIsNamed) {
  const std::string enforce = config_of(R"({"enforce": true})");
  EXPECT_TRUE(says(claim_of({"1Gi"}), "ask for 1024Mi more"));
  EXPECT_TRUE(says(claim_of({"2Gi"}, config_of(R"({"processes": 2})")), "2 CUDA contexts"));
  EXPECT_TRUE(says(claim_of({"2Gi", "3Gi"}, enforce), "one size"));
  EXPECT_TRUE(says(claim_of({"2Gi", "2Gi", "2Gi"}, enforce), "distinct GPUs"));
  EXPECT_TRUE(says(claim_of({"2Gi"}, config_of("[]")), "is not a map"));
  EXPECT_TRUE(says(claim_of({"2Gi"}, config_of(R"({"Enforce": true})")), "is unknown"));
  for (const char* count : {"0", "1.5", "1025", "\"2\"", "null", "-1"}) {
    EXPECT_TRUE(
        says(claim_of({"2Gi"}, config_of(cat(R"({"processes": )", count, "}"))), "1 to 1024"));
  }
  Claim claim = claim_of({"2Gi"});
  claim.mutable_status()->mutable_reserved_for(0)->set_resource("podgroups");
  EXPECT_TRUE(says(claim, "reserved for no pod"));
  auto& result =
      *claim.mutable_status()->mutable_allocation()->mutable_devices()->mutable_results(0);
  result.clear_consumed_capacity();
  EXPECT_TRUE(says(claim, "DRAConsumableCapacity"));
  result.set_admin_access(true);
  EXPECT_TRUE(says(claim, "adminAccess"));
  result.set_device("gpu-9");
  EXPECT_TRUE(says(claim, "has no GPU"));
}

TEST(Allocation, AClaimIsInUseOnlyOnItsNodeAndWithAPod) {
  Claim claim = claim_of({"2Gi"});
  EXPECT_TRUE(is_in_use(claim, "n"));
  EXPECT_FALSE(is_in_use(claim, "other"));
  claim.mutable_status()->clear_reserved_for();
  EXPECT_FALSE(is_in_use(claim, "n"));
}

TEST(Allocation, TheOldestPodsThatHaveLeftMakeRoomForNewOnes) {
  ClaimRecord record;
  for (int rank = 0; rank < 256; ++rank) {
    record.add_pods(cat(rank));
  }
  Claim claim = claim_of({"2Gi"});
  claim.mutable_status()->add_reserved_for()->set_uid("0");
  add_pods(claim, record);
  EXPECT_EQ(record.pods_size(), 256);
  EXPECT_EQ(record.pods(0) + record.pods(1) + record.pods(255), "02p");
}

TEST(Records, TheStoredFormStaysReadable) {
  const ClaimRecord record = *from_json<ClaimRecord>(std::string(R"({"uid": "u", "name": "s/n",
      "parts": [{"request": "r", "pool": "n/gpu-0", "device": "gpu-0", "uuid": "GPU-0",
                 "bytes": "9663676416", "processes": 2}],
      "pods": ["p"], "enforce": true, "shareable": true})"));
  EXPECT_EQ(
      record.ShortDebugString(),
      R"(uid: "u" name: "s/n" parts { request: "r" pool: "n/gpu-0" device: "gpu-0" )"
      R"(uuid: "GPU-0" bytes: 9663676416 processes: 2 } pods: "p" enforce: true shareable: true)");
}

}  // namespace
}  // namespace gpuadmit::kubernetes
