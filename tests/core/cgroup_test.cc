// Grants that are bound to a cgroup or to pods, and the names by which they find their processes.
#include "core/base/cgroups.h"
#include "tests/core/support.h"

namespace gpuadmit::core {
namespace {

using Cgroups = LedgerFixture;
using Names = std::vector<std::string>;

const std::string kPod = "0a1b2c3d-0000-4000-8000-00000000000a";
const std::string kOtherPod = "0a1b2c3d-0000-4000-8000-00000000000b";

GpuProcess in_cgroup(const std::string& path, std::uint32_t number, Bytes bytes,
                     const std::vector<std::uint32_t>& ancestors = {}) {
  GpuProcess process = on_gpu(number, bytes, ancestors);
  process.cgroups = cgroups_in(cat("0::", path, "\n"));
  return process;
}

Request for_cgroup(const std::string& name) { return {.cgroup = name, .adopt = true}; }

Request for_pod(const std::string& uid) {
  return {.owner = {kPodsUid}, .cgroup = cgroup_of_pod(uid), .pods = {uid}, .adopt = true};
}

Bytes used_by(const Ledger& ledger, const Grant& grant) {
  Bytes sum = 0;
  for (const auto& [pid, entry] : ledger.device("0")->account.processes().by_pid()) {
    const bool is_its = !entry.orphan && entry.holder == holder_of(grant.request, grant.id);
    sum += is_its ? entry.process.bytes : 0;
  }
  return sum;
}

TEST(CgroupNames, ComeFromEveryHierarchyDeepestFirst) {
  EXPECT_EQ(cgroups_in("3:memory:/a/b\n2:cpu,cpuacct:/\n1:name=systemd:/a/c:d/e\n0::/a\n"),
            (Names{"/a/c:d/e", "/a/b", "/a/c:d", "/a"}));
  EXPECT_EQ(cgroups_in("0::/\n"), Names{});
  EXPECT_EQ(cgroups_in(""), Names{});
}

TEST(CgroupNames, NameThePodUnderBothOfTheKubeletsSchemes) {
  const std::string underscored = "0a1b2c3d_0000_4000_8000_00000000000a";
  for (const std::string& path :
       {cat("/kubepods/burstable/pod", kPod, "/f00d"), cat("/kubepods/pod", kPod, "/f00d"),
        cat("/../../pod", kPod, "/f00d"),
        cat("/kubepods.slice/kubepods-pod", underscored, ".slice/cri-containerd-f00d.scope"),
        cat("/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod", underscored,
            ".slice/crio-f00d.scope/container"),
        cat("/system.slice/containerd.service/kubepods-burstable-pod", underscored,
            ".slice:cri-containerd:f00d")}) {
    EXPECT_EQ(std::ranges::count(cgroups_in("4:memory:" + path), cgroup_of_pod(kPod)), 1) << path;
  }
  EXPECT_EQ(cgroups_in("0::/podman/pod1"), (Names{"/podman/pod1", "/podman"}));
}

TEST_F(Cgroups, CountProcessesThatWereThereAndThoseThatJoinLater) {
  add();
  sample({in_cgroup("/job", 1, 70 * kGiB), in_cgroup("/jobs", 2, kGiB)});
  const Answer& held = ask(0, 72 * kGiB, for_cgroup("/job"));
  ASSERT_TRUE(held.grant) << held.message();
  EXPECT_EQ(status().foreign_bytes, kGiB);
  sample({in_cgroup("/job", 1, 70 * kGiB), in_cgroup("/job/step", 2, kGiB)});
  EXPECT_EQ(status().foreign_bytes, 0U);
  EXPECT_EQ(used_by(*ledger, current(held)), 71 * kGiB);
}

TEST_F(Cgroups, YieldToAProcessTreeAndToADeeperCgroupWhicheverCameFirst) {
  std::array<int, 3> order = {0, 1, 2};
  const std::vector<GpuProcess> processes = {in_cgroup("/a", 1, kGiB),
                                             in_cgroup("/a/b/c", 2, 2 * kGiB),
                                             in_cgroup("/a/b/c", 3, 4 * kGiB, {9})};
  do {
    ledger.reset();
    records.clear();
    add();
    sample(processes);
    std::map<int, const Answer*> held;
    for (const int one : order) {
      held[one] = one == 2 ? &ask(9, 5 * kGiB, {.adopt = true})
                           : &ask(0, 5 * kGiB, for_cgroup(one == 0 ? "/a" : "/a/b"));
    }
    for (int round = 0; round < 2; ++round) {
      for (const auto& [one, answer] : held) {
        EXPECT_EQ(used_by(*ledger, current(*answer)), kGiB << one);
      }
      sample(processes);
    }
  } while (std::ranges::next_permutation(order).found);
}

TEST_F(Cgroups, ShareOneContextAmongTheirGrantsAndOverrunTogether) {
  add();
  ask(0, kGiB, for_cgroup("/a"));
  ask(0, kGiB, for_cgroup("/a"));
  EXPECT_EQ(status().available_bytes, kH100Grantable - 3 * kGiB);
  sample({in_cgroup("/a", 1, 2 * kGiB), in_cgroup("/a", 2, 2 * kGiB)});
  EXPECT_EQ(status().overrun_bytes, kGiB - 2 * kGiB / 1000 * 16);
}

TEST_F(Cgroups, LeaveOrphansThatTheNextGrantTakesBack) {
  add();
  const Answer& first = ask(0, 9 * kGiB, for_cgroup("/a"));
  sample({in_cgroup("/a", 1, 9 * kGiB)});
  release(first);
  sample({in_cgroup("/a", 1, 9 * kGiB)});
  EXPECT_EQ(status().orphan_bytes, 9 * kGiB);
  EXPECT_TRUE(ask(0, kH100Grantable, for_cgroup("/a")).grant);
  EXPECT_EQ(status().orphan_bytes, 0U);
}

TEST_F(Cgroups, KeepTheirProcessesThroughARestartAndWhileTheyExit) {
  add();
  const Answer& held = ask(0, 9 * kGiB, for_cgroup("/a"));
  sample({in_cgroup("/a", 1, 9 * kGiB)});
  restart();
  sample({in_cgroup("/a", 1, 9 * kGiB)});
  EXPECT_EQ(used_by(*ledger, current(held)), 9 * kGiB);
  sample({in_cgroup("/", 1, 9 * kGiB)});
  EXPECT_EQ(used_by(*ledger, current(held)), 9 * kGiB);
}

TEST_F(Cgroups, OutliveTheirLeaseOnceTheyHaveBeenSeen) {
  add();
  const Answer& seen = ask(0, kGiB, {.cgroup = "/a", .cgroup_inode = 7, .ttl = 1min});
  const Answer& unseen = ask(0, kGiB, {.cgroup = "/b", .ttl = 1min});
  pass(2min);
  EXPECT_TRUE(current(seen).overdue());
  EXPECT_EQ(end_of(unseen), EndReason::kLeaseExpired);
}

TEST_F(Cgroups, OfPodsFollowTheListOfPodsAndHaveNoQuota) {
  start({.default_quota_bytes = kGiB});
  add();
  const Answer& held = ask(0, 9 * kGiB, for_pod(kPod));
  const std::vector<GpuProcess> processes = {in_cgroup("/kubepods/pod" + kPod + "/c", 1, kGiB),
                                             in_cgroup("/kubepods/pod" + kOtherPod, 2, 2 * kGiB)};
  sample(processes);
  EXPECT_EQ(status().foreign_bytes, 2 * kGiB);
  act()->set_pods(held.id(), {kPod, kOtherPod});
  restart();
  sample(processes);
  EXPECT_EQ(used_by(*ledger, current(held)), 3 * kGiB);
}

TEST_F(Cgroups, OfPodsAdoptWhatAnyOfThemUsesAlready) {
  start({});
  add();
  sample({in_cgroup("/kubepods/pod" + kOtherPod, 2, 50 * kGiB)});
  Request request = for_pod(kPod);
  request.pods.push_back(kOtherPod);
  const Answer& held = ask(0, 60 * kGiB, request);
  EXPECT_EQ(used_by(*ledger, current(held)), 50 * kGiB);
  EXPECT_EQ(status().foreign_bytes, 0);
}

}  // namespace
}  // namespace gpuadmit::core
