// A file of usage in which every user has a job in every hour, written by the daemon's own code.
#include <random>

#include "daemon/usage/usage_file.h"
#include "tests/bench/rig.h"

namespace gpuadmit::bench {

Figures write_usage(const std::string& state_dir, int hours) {
  const std::int64_t present = std::chrono::system_clock::now().time_since_epoch() / usage::kHour;
  std::mt19937_64 random(1);
  std::vector<store::Row> rows;
  for (std::int64_t hour = present - hours; hour < present; ++hour) {
    usage::HourSums sums;
    for (std::uint32_t user = 0; user < kUsers; ++user) {
      const auto granted = static_cast<double>(3600 + random() % 3600);
      sums.add(cat("user", user), cat("training-", random() % 20),
               Rig::device(random() % Rig::kDevices), {granted, granted / 2, 0, 60});
    }
    rows.push_back({store::Table::kHours, hour, sums.row().SerializeAsString()});
  }
  std::vector<const store::Row*> all(rows.size());
  std::ranges::transform(rows, all.begin(), [](const store::Row& row) { return &row; });
  const Status made =
      store::Database::create(usage::usage_path(state_dir), store::kUsageSchema, all);
  require(made.ok(), made ? "" : made.error().message);
  return {{"end_unix_ms", static_cast<double>((present * usage::kHour).count())}};
}

}  // namespace gpuadmit::bench
