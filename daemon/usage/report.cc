#include "daemon/usage/report.h"

#include <algorithm>
#include <unordered_map>

#include "daemon/usage/usage_file.h"
#include "os/files.h"

namespace gpuadmit::usage {
namespace {

using By = v1::GetUsageRequest::By;
using Sums = std::unordered_map<std::string, Amounts>;

// With the longest labels, these are still under the 4 MiB that gRPC clients accept.
constexpr std::size_t kMostRows = 10'000;
constexpr std::size_t kMostNamesInMemory = 200'000;

const std::string& name_in(const Hour::Entry& entry, By by) {
  return by == v1::GetUsageRequest::LABEL    ? entry.label()
         : by == v1::GetUsageRequest::DEVICE ? entry.device()
                                             : entry.user();
}

void add_row(const std::string& name, const Amounts& seconds, By by, v1::GetUsageResponse& out) {
  v1::Usage& row = *out.add_usage();
  by == v1::GetUsageRequest::LABEL    ? row.set_label(name)
  : by == v1::GetUsageRequest::DEVICE ? row.set_device(name)
                                      : row.set_user(name);
  row.set_granted_gib_hours(seconds.granted / 3600);
  row.set_used_gib_hours(seconds.used / 3600);
  row.set_ungranted_gib_hours(seconds.ungranted / 3600);
  row.set_waited_hours(seconds.waited / 3600);
}

void fill(Sums sums, By by, v1::GetUsageResponse& out) {
  std::optional<Amounts> others;
  if (const auto node = sums.extract(kOthers)) {
    others = node.mapped();
  }
  std::vector<std::pair<std::string, Amounts>> rows(sums.begin(), sums.end());
  const auto taken = [](const Amounts& one) {
    return std::max(one.granted, one.used) + one.ungranted;
  };
  std::ranges::sort(rows, [&](const auto& a, const auto& b) {
    return taken(a.second) != taken(b.second) ? taken(a.second) > taken(b.second)
                                              : a.first < b.first;
  });
  // A cgroup's path can be four times as long as a label.
  std::size_t bytes = 0;
  for (const auto& [name, amounts] : rows) {
    bytes += name.size();
    if (std::cmp_less(out.usage_size(), kMostRows) && bytes <= 256 * kMostRows) {
      add_row(name, amounts, by, out);
    } else {
      (others ? *others : others.emplace()).add(amounts);
    }
  }
  if (others) {
    add_row(kOthers, *others, by, out);
  }
}

}  // namespace

Status report(const std::string& path, const v1::GetUsageRequest& request,
              const std::string& caller, v1::GetUsageResponse& response) {
  if (!v1::GetUsageRequest::By_IsValid(request.by())) {
    return invalid("by: must be USER, LABEL or DEVICE");
  }
  if (!os::exists(path)) {
    return Done{};
  }
  Sums sums;
  const auto add_hour = [&](std::int64_t key, const Hour& hour) {
    for (const Hour::Entry& entry : hour.entries()) {
      if (request.mine() && entry.user() != caller) {
        continue;
      }
      if (sums.empty()) {
        response.set_since_unix_ms(static_cast<std::uint64_t>((key * kHour).count()));
      }
      const std::string& name = name_in(entry, request.by());
      const bool has_room = sums.size() < kMostNamesInMemory || sums.contains(name);
      (has_room ? sums[name] : sums[kOthers]).add(amounts_of(entry));
    }
    return true;
  };
  const auto first = static_cast<std::int64_t>(request.since_unix_ms() /
                                               static_cast<std::uint64_t>(kHour.count()));
  auto database =
      store::Database::open(path, store::Database::Mode::kReadOnly, store::kUsageSchema);
  const Status read =
      database ? store::scan_as<Hour>(*database, store::Table::kHours, first - 1, add_hour)
               : database.error();
  if (!read) {
    return explain(path, read.error());
  }
  fill(std::move(sums), request.by(), response);
  return Done{};
}

}  // namespace gpuadmit::usage
