// gpuadmit usage: a table with bars, or CSV.
#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "client/cli/commands.h"
#include "client/cli/console.h"
#include "client/cli/layout.h"
#include "client/cli/phrases.h"
#include "core/base/check.h"

namespace gpuadmit::cli {
namespace {

constexpr std::size_t kLongestName = 22;
constexpr int kBarCells = 16;

const std::string& name_of(const v1::Usage& row) {
  return row.has_label() ? row.label() : row.has_device() ? row.device() : row.user();
}

std::string decimal(double value, int places) {
  std::array<char, 320> text{};
  return {text.data(),
          std::to_chars(text.begin(), text.end(), value, std::chars_format::fixed, places).ptr};
}

// A spreadsheet runs a cell that starts like a formula, even in quotes, unless it has an
// apostrophe.
std::string csv_cell(const std::string& name) {
  const std::string text = printable(name);
  std::string cell = "\"";
  if (trim(text).find_first_of("=+-@") == 0) {
    cell += '\'';
  }
  for (const char letter : text) {
    cell += letter == '"' ? "\"\"" : std::string(1, letter);
  }
  return cell + '"';
}

std::string csv_of(const v1::GetUsageResponse& report, const std::string& by) {
  std::string text = by + ",granted_gib_hours,used_gib_hours,ungranted_gib_hours,waited_hours\n";
  for (const v1::Usage& row : report.usage()) {
    text += csv_cell(name_of(row));
    for (const double hours : {row.granted_gib_hours(), row.used_gib_hours(),
                               row.ungranted_gib_hours(), row.waited_hours()}) {
      text += "," + decimal(hours, 6);
    }
    text += "\n";
  }
  return text;
}

// With what it used beyond its grants, or without one.
double taken_by(const v1::Usage& row) {
  return std::max(row.granted_gib_hours(), row.used_gib_hours()) + row.ungranted_gib_hours();
}

// The marks are those of `gpuadmit status`.
std::string bar(const v1::Usage& row, double longest) {
  const auto cells = [&](double hours) {
    return static_cast<std::size_t>(longest > 0 ? std::lround(hours / longest * kBarCells) : 0);
  };
  const std::size_t granted = cells(row.granted_gib_hours());
  const std::size_t used = std::min(granted, cells(row.used_gib_hours()));
  return std::string(used, '#') + std::string(granted - used, '=') +
         std::string(cells(taken_by(row)) - granted, 'x');
}

std::string table_of(const v1::GetUsageResponse& report, const std::string& by,
                     const v1::GetStatusResponse& status) {
  if (report.usage().empty()) {
    return "no usage\n";
  }
  double longest = 0;
  for (const v1::Usage& row : report.usage()) {
    longest = std::max(longest, taken_by(row));
  }
  const auto rounded = [&](double hours) {
    return decimal(hours, longest < 10 ? 3 : longest < 1000 ? 1 : 0);
  };
  std::vector<std::vector<std::string>> rows = {{by == "user"    ? "USER"
                                                 : by == "label" ? "LABEL"
                                                                 : "DEVICE",
                                                 ">GRANTED", ">USED", ">%", ">NO GRANT", ">WAITED",
                                                 ""}};
  for (const v1::Usage& row : report.usage()) {
    std::string name = row.has_device() && row.device().empty() ? "(any)" : name_of(row);
    for (const v1::DeviceStatus& device : status.devices()) {
      name = device.uuid() == name ? cat("GPU ", device.device_ordinal()) : name;
    }
    const double granted = row.granted_gib_hours();
    rows.push_back({fit(name, kLongestName), rounded(granted), rounded(row.used_gib_hours()),
                    granted > 0 ? decimal(100 * row.used_gib_hours() / granted, 0) + "%" : "",
                    rounded(row.ungranted_gib_hours()),
                    whole_seconds(static_cast<std::uint64_t>(row.waited_hours() * 3'600'000)),
                    bar(row, longest)});
  }
  return cat("GiB-hours since ", local_time(report.since_unix_ms()),
             status.simulated() ? "  SIMULATED" : "", "\n", table(rows, SIZE_MAX),
             "# granted, used  = granted, unused  x used beyond a grant, or without one\n");
}

}  // namespace

Result<int> show_usage(const Arguments& arguments, Console& console) {
  const std::string by = lowercase(trim(arguments.by));
  const std::map<std::string, v1::GetUsageRequest::By> ways = {
      {"user", v1::GetUsageRequest::USER},
      {"label", v1::GetUsageRequest::LABEL},
      {"device", v1::GetUsageRequest::DEVICE}};
  if (!ways.contains(by)) {
    return invalid("--by: ", quote(arguments.by), " is not user, label or device");
  }
  if (arguments.csv && console.json) {
    return invalid("--csv: cannot go with --json");
  }
  v1::GetUsageRequest request;
  request.set_by(ways.at(by));
  request.set_mine(arguments.mine);
  if (arguments.since) {
    request.set_since_unix_ms(unix_ms_before_now(*arguments.since));
  }
  GPUADMIT_ASSIGN(const v1::GetUsageResponse report, console.daemon.call(request));
  GPUADMIT_ASSIGN(const v1::GetStatusResponse status, console.daemon.call(v1::GetStatusRequest()));
  if (!report.problem().empty()) {
    say("gpuadmit: the latest usage is missing, as it cannot be stored: " +
        printable(report.problem()));
  }
  console.show(report, arguments.csv ? csv_of(report, by) : table_of(report, by, status));
  return kDone;
}

}  // namespace gpuadmit::cli
