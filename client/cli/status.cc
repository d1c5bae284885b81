// gpuadmit status: a bar for each GPU, its holders, and the queue.
#include <unistd.h>

#include <algorithm>
#include <array>

#include "client/cli/commands.h"
#include "client/cli/console.h"
#include "client/cli/layout.h"
#include "client/cli/phrases.h"
#include "core/base/check.h"
#include "os/files.h"
#include "os/sleep.h"
#include "proto/convert.h"
#include "proto/json.h"

namespace gpuadmit::cli {
namespace {

constexpr std::size_t kColumns = 80;
constexpr std::size_t kBarCells = 48;
constexpr int kMostWaitersShown = 20;

// Each part has a mark of its own, so that the bar reads without colour.
struct Part {
  char mark;
  const char* colour;
  const char* name;
};
constexpr std::array<Part, 6> kParts = {{{'#', "32", "granted, used"},
                                         {'=', "36", "granted, idle"},
                                         {'x', "31", "foreign"},
                                         {':', "33", "driver"},
                                         {'-', "35", "withheld"},
                                         {'.', "2", "available"}}};

// In the order of kParts. Orphans and overruns have no grant, so they are drawn as foreign.
std::array<Bytes, kParts.size()> sizes_of(const v1::DeviceStatus& device) {
  const Bytes used =
      std::min(saturating_sub(device.used_bytes(), device.overrun_bytes()), device.granted_bytes());
  const Bytes foreign = device.foreign_bytes() + device.orphan_bytes() + device.overrun_bytes();
  const Bytes driver = device.driver_bytes() + device.context_bytes() + device.own_context_bytes();
  const Bytes withheld =
      saturating_sub(device.capacity_bytes(),
                     device.granted_bytes() + foreign + driver + device.available_bytes());
  return {used, device.granted_bytes() - used, foreign, driver, withheld, device.available_bytes()};
}

class Painter {
 public:
  [[nodiscard]] std::string paint(const char* colour, const std::string& text) const {
    return coloured_ && !text.empty() ? cat("\033[", colour, "m", text, "\033[0m") : text;
  }

  [[nodiscard]] std::string bar(const v1::DeviceStatus& device) const {
    const auto sizes = sizes_of(device);
    Bytes total = 1;
    for (const Bytes size : sizes) {
      total += size;
    }
    std::string text;
    Bytes sum = 0;
    std::size_t drawn = 0;
    for (std::size_t i = 0; i < kParts.size(); ++i) {
      sum += sizes.at(i);
      const std::size_t end = (sum * kBarCells + total / 2) / total;
      text += paint(kParts.at(i).colour, std::string(end - drawn, kParts.at(i).mark));
      drawn = end;
    }
    return cat("[", text, std::string(kBarCells - drawn, ' '), "]");
  }

  [[nodiscard]] std::string legend() const {
    std::vector<std::string> entries;
    entries.reserve(kParts.size());
    for (const Part& part : kParts) {
      entries.push_back(cat(paint(part.colour, std::string(1, part.mark)), " ", part.name));
    }
    return join(entries, "  ") + "\n";
  }

 private:
  const bool coloured_ = isatty(STDOUT_FILENO) == 1 &&
                         os::environment_variable("NO_COLOR").empty() &&
                         os::environment_variable("TERM") != "dumb";
};

std::string padded(const std::string& text, std::size_t width) {
  return std::string(saturating_sub(width, text.size()), ' ') + text;
}

std::string draw_device(const v1::DeviceStatus& device, const Painter& painter) {
  const bool healthy = device.health() == v1::DeviceStatus::HEALTHY;
  std::string text = cat(
      painter.paint("1", cat("GPU ", device.device_ordinal(), "  ", fit(device.model_name(), 40))),
      "  ", painter.paint(healthy ? "32" : "1;31", v1::DeviceStatus::Health_Name(device.health())),
      "  generation ", device.device_health_generation(), "\n",
      wrap(device.cause(), "  ", kColumns), "  ", painter.bar(device), " ",
      format_size(device.available_bytes()), " of ", format_size(device.grantable_bytes()),
      " left\n");
  for (const v1::Use& use : device.uses()) {
    text += fit(cat(padded(format_size(use.bytes()), 12), "  ",
                    padded(lowercase(v1::Use::Kind_Name(use.kind())), 7), "  ", use.grant_id(),
                    use.grant_id().empty() ? "" : "  ", describe(from_api(use))),
                kColumns) +
            "\n";
  }
  return text;
}

std::string draw_queue(const v1::ListGrantsResponse& grants) {
  std::string text = grants.waiters().empty() ? "" : "Waiting\n";
  for (const v1::Waiter& waiter : grants.waiters()) {
    if (waiter.position() > kMostWaitersShown) {
      return cat(text, "  and ", grants.waiters_size() - kMostWaitersShown,
                 " more; see `gpuadmit grants`\n");
    }
    const Use who{.pid = waiter.pid(), .user = waiter.user(), .name = name_of(waiter)};
    text += fit(cat("  ", waiter.position(), ". ", size_of(waiter), " for ",
                    whole_seconds(waiter.waited_ms()), "  ", describe(who)),
                kColumns) +
            "\n";
  }
  return text;
}

Result<std::string> draw(const v1::GetStatusResponse& status, Console& console) {
  const Painter painter;
  std::string text = cat("gpuadmitd ", status.version(),
                         status.simulated() ? painter.paint("1;33", "  SIMULATED") : "",
                         status.detached() ? painter.paint("1;31", "  DETACHED") : "",
                         "  GPUs: ", status.devices_size(), "  grants: ", status.grant_count(),
                         "  waiting: ", status.waiter_count(), "\n");
  for (const std::string& problem : {status.driver_problem(), status.store_problem()}) {
    text += problem.empty() ? "" : wrap("problem: " + problem, "", kColumns);
  }
  for (const std::string& warning : status.warnings()) {
    text += wrap("warning: " + warning, "", kColumns);
  }
  for (const v1::DeviceStatus& device : status.devices()) {
    text += "\n" + draw_device(device, painter);
  }
  if (status.waiter_count() > 0) {
    GPUADMIT_ASSIGN(const v1::ListGrantsResponse grants, console.list(v1::ListGrantsRequest()));
    text += "\n" + draw_queue(grants);
  }
  return text + "\n" + painter.legend();
}

}  // namespace

Result<int> show_status(const Arguments& arguments, Console& console) {
  do {
    GPUADMIT_ASSIGN(const v1::GetStatusResponse status, console.fresh_status());
    if (console.json) {
      print(to_json(status, arguments.watch) + "\n");
      continue;
    }
    GPUADMIT_ASSIGN(const std::string text, draw(status, console));
    const bool redraws = arguments.watch && isatty(STDOUT_FILENO) == 1;
    print(cat(redraws ? "\033[H\033[J" : "", text, arguments.watch && !redraws ? "\n" : ""));
  } while (arguments.watch && os::sleep_for(std::chrono::seconds(1)));
  return kDone;
}

}  // namespace gpuadmit::cli
