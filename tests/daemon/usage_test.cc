// The hourly sums, their file and the history of peaks, with a time that the test sets.
#include "daemon/usage/meter.h"
#include "daemon/usage/report.h"
#include "daemon/usage/usage_file.h"
#include "tests/daemon/support.h"

namespace gpuadmit::usage {
namespace {

using daemon::must;
using namespace std::chrono_literals;

constexpr std::int64_t kSomeHour = 490'000;

core::Grant run_of(const std::string& label, Bytes peak, std::uint32_t uid = 1000) {
  static std::uint64_t count = 0;
  return {.id = core::GrantId{++count},
          .request = {.owner = {uid, "alice"}, .label = label},
          .bytes = 10 * kGiB,
          .devices = {{.device = "a", .peak_bytes = peak}, {.device = "b"}}};
}

class Usage : public testing::Test {
 protected:
  // The GiB-hours of each hour, from kSomeHour on, of a grant of 10 GiB on each of two GPUs.
  std::map<std::int64_t, double> hold(Duration length, Duration unix_time_at_end) {
    core::Grant grant = run_of("job", 0);
    meter_.note(grant, {core::Instant(1h), kSomeHour * kHour});
    grant.state = core::GrantState::kEnded;
    meter_.note(grant, {core::Instant(1h + length), unix_time_at_end});
    std::map<std::int64_t, double> found;
    for (const auto& [hour, sums] : meter_.take({core::Instant(1h + length), unix_time_at_end})) {
      const Hour row = sums.row();
      for (const Hour::Entry& entry : row.entries()) {
        found[hour - kSomeHour] += entry.granted_gib_seconds() / 3600;
      }
    }
    return found;
  }
  Status write(std::int64_t hour, const std::string& label = "job") {
    Update update;
    update.hours[hour].add("alice", label, "a", {.granted = 3600});
    return file_.write(update);
  }
  v1::GetUsageResponse by_label(std::int64_t since_hour = 0) {
    v1::GetUsageRequest request;
    request.set_by(v1::GetUsageRequest::LABEL);
    request.set_since_unix_ms(static_cast<std::uint64_t>((since_hour * kHour).count()) + 1);
    v1::GetUsageResponse response;
    must(report(usage_path(folder_.path), request, "", response));
    return response;
  }
  std::optional<Bytes> learn(const core::Grant& grant) {
    peaks_.learn(grant, rows_);
    return peaks_.size_for(grant.request.owner.uid, grant.request.label);
  }

  daemon::NullListener listener_;
  core::Ledger ledger_{{}, 1, listener_};
  Meter meter_{ledger_};
  daemon::Folder folder_;
  UsageFile file_{usage_path(folder_.path)};
  PeakHistory peaks_;
  std::vector<store::Row> rows_;
};

using ByHour = std::map<std::int64_t, double>;

TEST_F(Usage, AGrantIsSplitAmongItsHours) {
  EXPECT_EQ(hold(2h, (kSomeHour + 2) * kHour + 15min), (ByHour{{0, 15}, {1, 20}, {2, 5}}));
}

TEST_F(Usage, AClockThatIsSetMovesTheHoursAndKeepsTheirSum) {
  EXPECT_EQ(hold(30min, (kSomeHour + 9000) * kHour + 45min), (ByHour{{9000, 10}}));
  EXPECT_EQ(hold(30min, (kSomeHour - 9000) * kHour + 45min), (ByHour{{-9000, 10}}));
  EXPECT_EQ(hold(3h, 1min), (ByHour{{-kSomeHour, 60}}));
}

TEST_F(Usage, AHoldersUseCountsOnceWhenItsOldestGrantEnds) {
  const auto at = [](Duration time) {
    return Moment{core::Instant(time), kSomeHour * kHour + time};
  };
  const core::ProcessId process{7, 1};
  ledger_.set_record("a", std::make_shared<core::Record>());
  meter_.start(at(0s).instant, at(0s));
  const auto begin = [&](std::uint64_t number, Duration time) {
    const core::GrantId id{number};
    ledger_.restore(core::Grant{.id = id,
                                .request = {.process = process},
                                .bytes = kGiB,
                                .devices = {{.device = "a"}},
                                .created = at(time).instant});
    meter_.note(*ledger_.grant(id), at(time));
    return id;
  };
  const core::GrantId first = begin(1, 0s);
  begin(2, 10s);
  ledger_.apply_sample("a", {.serial = ledger_.begin_sample("a"),
                             .processes = {{.id = process, .bytes = kGiB}},
                             .taken = at(20s).instant});
  core::Grant ended = *ledger_.grant(first);
  ended.state = core::GrantState::kEnded;
  ledger_.end(first, {});
  meter_.note(ended, at(30s));
  const Hour hour = meter_.take(at(60s)).at(kSomeHour).row();
  ASSERT_EQ(hour.entries_size(), 1);
  EXPECT_EQ(hour.entries(0).granted_gib_seconds(), 30 + 50);
  EXPECT_EQ(hour.entries(0).used_gib_seconds(), 60);
}

TEST_F(Usage, AnHourThatComesAgainIsAddedTo) {
  for (const std::int64_t hour : {kSomeHour, kSomeHour + 1, kSomeHour}) {
    must(write(hour));
  }
  EXPECT_EQ(by_label().usage(0).granted_gib_hours(), 3);
  EXPECT_EQ(by_label(kSomeHour + 1).usage(0).granted_gib_hours(), 1);
}

TEST_F(Usage, MoreThanAYearIsKeptAndAWrongDateErasesNoneOfIt) {
  Update update;
  for (std::int64_t hour = 0; hour < kHoursKept; ++hour) {
    update.hours[kSomeHour + hour].add("alice", "job", "a", {.granted = 3600});
  }
  must(file_.write(update));
  must(write(2 * kSomeHour));
  EXPECT_GT(kHoursKept, 366 * 24);
  EXPECT_EQ(by_label().usage(0).granted_gib_hours(), kHoursKept);
  EXPECT_EQ(by_label().since_unix_ms(), ((kSomeHour + 1) * kHour).count());
}

TEST_F(Usage, AUsersFurtherLabelsInAnHourAreSummedUp) {
  for (std::size_t label = 0; label < kMostLabelsPerUser + 10; ++label) {
    must(write(kSomeHour, cat("job ", 100 + label)));
  }
  const v1::GetUsageResponse report = by_label();
  ASSERT_EQ(report.usage_size(), kMostLabelsPerUser + 1);
  EXPECT_EQ(report.usage().rbegin()->label(), kOthers);
  EXPECT_EQ(report.usage().rbegin()->granted_gib_hours(), 10);
}

TEST_F(Usage, WhatAFailingDiskRefusedIsWrittenOnceLater) {
  must(write(kSomeHour));
  {
    const daemon::FailingDisk disk;
    EXPECT_FALSE(write(kSomeHour));
    EXPECT_FALSE(write(kSomeHour));
  }
  must(write(kSomeHour));
  EXPECT_EQ(by_label().usage(0).granted_gib_hours(), 4);
}

TEST_F(Usage, TheLargestPeakOfTheLastFiveRunsCountsWithATenthMore) {
  EXPECT_EQ(learn(run_of("job", 0)), std::nullopt);
  EXPECT_EQ(learn(run_of("job", 5000 * kMiB)), 5500 * kMiB);
  for (int run = 1; run < kRunsRemembered; ++run) {
    EXPECT_EQ(learn(run_of("job", 1000 * kMiB)), 5500 * kMiB);
  }
  EXPECT_EQ(learn(run_of("job", 1000 * kMiB)), 1100 * kMiB);
  EXPECT_EQ(peaks_.size_for(1001, "job"), std::nullopt);
}

TEST_F(Usage, ARunThatHitItsLimitGetsHalfMoreOrWhatItWasRefused) {
  core::Grant grant = run_of("a", kGiB);
  grant.refused_bytes = 10 * kGiB + 1;
  EXPECT_EQ(learn(grant), 15 * kGiB);
  grant.request.label = "b";
  grant.refused_bytes = 30 * kGiB;
  EXPECT_EQ(learn(grant), 33 * kGiB);
}

TEST_F(Usage, ARunThatWasPreemptedCanOnlyRaiseTheSize) {
  const auto preempted = [](Bytes peak) {
    core::Grant grant = run_of("job", peak);
    grant.recall = core::Recall{.preempts = true};
    return grant;
  };
  EXPECT_EQ(learn(preempted(kGiB)), std::nullopt);
  learn(run_of("job", 5000 * kMiB));
  for (int run = 0; run < 2 * kRunsRemembered; ++run) {
    EXPECT_EQ(learn(preempted(kGiB)), 5500 * kMiB);
  }
  EXPECT_EQ(learn(preempted(6000 * kMiB)), 6600 * kMiB);
}

TEST_F(Usage, OneUsersManyLabelsPushOutOnlyTheirOwnOldestAlsoInTheFile) {
  learn(run_of("job 0", kGiB, 1001));
  for (std::size_t label = 0; label <= kMostPeakLabelsPerUser; ++label) {
    learn(run_of(cat("job ", label), kGiB));
  }
  must(file_.write({.peaks = rows_}));
  Checkpoint checkpoint;
  PeakHistory loaded;
  must(UsageFile(usage_path(folder_.path)).load(checkpoint, loaded));
  for (const PeakHistory* history : {&peaks_, &loaded}) {
    EXPECT_FALSE(history->size_for(1000, "job 0"));
    EXPECT_TRUE(history->size_for(1000, "job 1"));
    EXPECT_TRUE(history->size_for(1001, "job 0"));
  }
}

}  // namespace
}  // namespace gpuadmit::usage
