#include "tests/daemon/support.h"

namespace gpuadmit::daemon {

TEST(Settings, AreReadFromTheirSections) {
  const Settings settings = settings_of(
      "[daemon]\nsample_interval = '250ms'\n[access]\npriority_ceiling = 3\n"
      "quotas = {root = '8GiB', 61001 = '1GiB'}\n[limits]\nevents = 7\n[health]\nfatal_xids = "
      "[13]");
  EXPECT_EQ(settings.sample_interval, Duration(250));
  EXPECT_EQ(settings.priority_ceiling, 3);
  EXPECT_EQ(settings.limits.quota_bytes,
            (std::map<std::uint32_t, Bytes>{{0, 8 * kGiB}, {61001, kGiB}}));
  EXPECT_EQ(settings.most_events, 7U);
  EXPECT_EQ(settings.xids.fatal, std::set<std::uint32_t>{13});
  EXPECT_FALSE(settings.xids.application.contains(13));
  EXPECT_TRUE(settings.unmatched({}).empty());
}

TEST(Settings, AHoldIsASpanAboveZeroOrForever) {
  EXPECT_EQ(settings_of("").limits.hold, std::chrono::minutes(30));
  EXPECT_EQ(settings_of("[queue]\nhold = '1h'").limits.hold, std::chrono::hours(1));
  EXPECT_EQ(settings_of("[queue]\nhold = 'Forever'").limits.hold, kForever);
  for (const char* value : {"'0'", "30", "'never'"}) {
    const auto settings = parse_settings("/c.toml", cat("[queue]\nhold = ", value));
    ASSERT_FALSE(settings) << value;
    EXPECT_TRUE(settings.error().message.starts_with("/c.toml:2: queue.hold: ")) << value;
  }
}

TEST(Settings, ANameThatDoesNotExistIsAWarningAndGivesNothing) {
  const Settings settings =
      settings_of("[access]\nadmin_group = 'no-such-group'\nquotas = {no-such-user = '1GiB'}");
  EXPECT_FALSE(settings.admin_gid);
  EXPECT_TRUE(settings.limits.quota_bytes.empty());
  const auto warnings = settings.unmatched({});
  ASSERT_EQ(warnings.size(), 2U);
  EXPECT_TRUE(warnings[0].starts_with("/c.toml:2: access.admin_group"));
  EXPECT_TRUE(warnings[1].starts_with("/c.toml:3: access.quotas"));
}

TEST(Settings, TheQuotaOfAnUnknownUserIsStillChecked) {
  EXPECT_FALSE(parse_settings("", "[access.quotas]\nno-such-user = 'much'"));
}

TEST(Settings, AReaderKeepsItsValueThroughASwap) {
  CurrentSettings current(settings_of("[access]\npriority_ceiling = 1"));
  const auto before = current.read();
  current.swap(settings_of("[access]\npriority_ceiling = 2"));
  EXPECT_EQ(before->priority_ceiling, 1);
  EXPECT_EQ(current.read()->priority_ceiling, 2);
}

}  // namespace gpuadmit::daemon
