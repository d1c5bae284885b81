// gpuadmit status: a bar for each GPU, its holders, the start gate, the recalls and the queue.
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numeric>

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

using Lines = std::vector<std::string>;
using Notes = std::map<std::string, std::string>;  // by grant id

constexpr std::size_t kLongestList = 20;
// A holder at work has pauses too.
constexpr std::uint64_t kShortestIdleShown = 2000;

// Each part has a mark of its own, so that the bar reads without colour.
struct Part {
  char mark;
  const char* colour;
  const char* name;
};
constexpr std::array<Part, 6> kParts = {{{'#', "32", "granted, used"},
                                         {'=', "36", "granted, unused"},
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

std::string paint(const char* colour, const std::string& text) {
  static const bool coloured = isatty(STDOUT_FILENO) == 1 &&
                               os::environment_variable("NO_COLOR").empty() &&
                               os::environment_variable("TERM") != "dumb";
  return coloured && !text.empty() ? cat("\033[", colour, "m", text, "\033[0m") : text;
}

std::string bar(const v1::DeviceStatus& device, std::size_t cells) {
  const auto sizes = sizes_of(device);
  const Bytes total = std::accumulate(sizes.begin(), sizes.end(), Bytes{1});
  std::string text;
  Bytes sum = 0;
  std::size_t drawn = 0;
  for (std::size_t i = 0; i < kParts.size(); ++i) {
    sum += sizes.at(i);
    const std::size_t end = (sum * cells + total / 2) / total;
    text += paint(kParts.at(i).colour, std::string(end - drawn, kParts.at(i).mark));
    drawn = end;
  }
  return cat("[", text, std::string(cells - drawn, ' '), "] ",
             format_size(device.available_bytes()), " of ", format_size(device.grantable_bytes()),
             " left");
}

std::string legend() {
  std::string text;
  for (const Part& part : kParts) {
    text += cat(text.empty() ? "" : "  ", paint(part.colour, {part.mark}), " ", part.name);
  }
  return text + "\n";
}

std::string padded(const std::string& text, std::size_t width) {
  return std::string(saturating_sub(width, text.size()), ' ') + text;
}

std::string line_of(const v1::Use& use, const Notes& notes) {
  const auto note = use.kind() == v1::Use::GRANTED ? notes.find(use.grant_id()) : notes.end();
  return cat(padded(format_size(use.bytes()), 10), "  ",
             padded(lowercase(v1::Use::Kind_Name(use.kind())), 7), "  ", use.grant_id(),
             use.grant_id().empty() ? "" : "  ", use.enforced() ? "enforced  " : "",
             note == notes.end() ? "" : note->second + "  ", describe(from_api(use)));
}

// Rows for the memory that no process is known to have.
Lines rows_beside_uses(const v1::DeviceStatus& device) {
  const auto row = [](Bytes bytes, const char* kind, const char* what) {
    return bytes == 0
               ? Lines()
               : Lines{cat(padded(format_size(bytes), 10), "  ", padded(kind, 7), "  ", what)};
  };
  return device.has_host_bytes()
             ? row(device.host_bytes(), "host", "the host's own programs and kernel")
             : row(device.unattributed_bytes(), "unknown",
                   "the driver names no process; see `gpuadmit doctor`");
}

Lines rows_of(const v1::DeviceStatus& device, const Notes& notes) {
  Lines rows = rows_beside_uses(device);
  for (const v1::Use& use : device.uses()) {
    rows.push_back(line_of(use, notes));
  }
  return rows;
}

std::string draw_device(const v1::GetStatusResponse& status, const v1::DeviceStatus& device,
                        const Notes& notes, bool one_line) {
  const std::string gpu = cat("GPU ", device.device_ordinal(), "  ");
  const std::string health = paint(device.health() == v1::DeviceStatus::HEALTHY ? "32" : "1;31",
                                   v1::DeviceStatus::Health_Name(device.health()));
  const auto instances =
      std::ranges::count(status.devices(), device.uuid(), &v1::DeviceStatus::mig_parent);
  const std::string divided =
      cat("in MIG mode, with ", instances, instances == 1 ? " instance" : " instances");
  if (one_line) {
    return cat(paint("1", gpu), instances > 0 ? divided : bar(device, 30), "  ", health, "\n");
  }
  std::string text = cat("\n", paint("1", gpu + fit(device.model_name(), 40)), "  ", health,
                         "  generation ", device.device_health_generation(), "\n");
  if (const v1::DeviceStatus* parent = parent_of(status, device)) {
    text += cat("  an instance of GPU ", parent->device_ordinal(), ": ", printable(device.uuid()),
                "\n");
  }
  if (!device.users().empty()) {
    text += wrap("only for " + join({device.users().begin(), device.users().end()}, ", "), "  ");
  }
  const bool is_healthy = device.health() == v1::DeviceStatus::HEALTHY;
  text += wrap(instances > 0 && is_healthy ? divided : device.cause(), "  ");
  text += instances > 0 ? "" : cat("  ", bar(device, 48), "\n");
  for (const std::string& row : rows_of(device, notes)) {
    text += fit("  " + row) + "\n";
  }
  return text;
}

// Only where it tells more than the lists of holders do.
Lines lines_of_users(const v1::GetStatusResponse& status) {
  const auto is_notable = [](const v1::UserStatus& user) {
    return user.ungranted_bytes() > 0 || user.has_quota_bytes();
  };
  Lines lines;
  if (status.users_size() < 2 && std::ranges::none_of(status.users(), is_notable)) {
    return lines;
  }
  for (const v1::UserStatus& user : status.users()) {
    std::string line = cat(fit(user.user(), 20), ": ", format_size(user.granted_bytes()));
    line += user.has_quota_bytes() ? " of " + format_size(user.quota_bytes()) : "";
    line += cat(" granted, ", format_size(user.used_bytes()), " used");
    line += user.ungranted_bytes() > 0
                ? cat(", ", format_size(user.ungranted_bytes()), " without a grant")
                : "";
    if (user.has_granted_lately_gib_hours()) {
      const std::string lately =
          cat(std::llround(user.granted_lately_gib_hours()), " GiB-hours lately");
      line += (line.size() + lately.size() + 4 > kColumns ? "\n" : "; ") + lately;
    }
    lines.push_back(std::move(line));
  }
  return lines;
}

// With `compact`, a GPU takes one line and its holders join the lists. A list has `most` lines.
std::string draw(const v1::GetStatusResponse& status, const v1::ListGrantsResponse& list,
                 bool compact, std::size_t most) {
  std::string text =
      cat("gpuadmitd ", status.version(), status.simulated() ? paint("1;33", "  SIMULATED") : "",
          status.detached() ? paint("1;31", "  DETACHED") : "", "  GPUs: ", status.devices_size(),
          "  grants: ", status.grant_count(), "  waiting: ", status.waiter_count(), "\n");
  for (const std::string& problem : {status.driver_problem(), status.store_problem()}) {
    text += problem.empty() ? "" : wrap("problem: " + problem, "");
  }
  for (const std::string& warning : status.warnings()) {
    text += wrap("warning: " + warning, "");
  }
  Notes notes;
  for (const v1::Grant& grant : list.grants()) {
    std::string note = yielding_of(grant);
    if (grant.idle_for_ms() >= kShortestIdleShown) {
      note = cat(note == "idle" ? "offered" : note, note.empty() ? "" : " ",
                 "idle:", whole_seconds(grant.idle_for_ms()));
    }
    if (!note.empty()) {
      notes[grant.id()] = std::move(note);
    }
  }
  Lines holders;
  for (const v1::DeviceStatus& device : status.devices()) {
    text += draw_device(status, device, notes, compact);
    for (const std::string& row : rows_of(device, notes)) {
      holders.push_back(cat("GPU ", device.device_ordinal(), row));
    }
  }
  Lines gate;
  for (const v1::Grant::Gate state : {v1::Grant::STARTING, v1::Grant::WAITING}) {
    for (const v1::Grant& grant : list.grants()) {
      if (grant.gate() == state) {
        gate.push_back(cat(padded(lowercase(v1::Grant::Gate_Name(state)), 8), "  ", grant.id(),
                           "  GPU ", ordinals_of(grant), "  ", holder_of(grant)));
      }
    }
  }
  Lines queue;
  for (const v1::Waiter& waiter : list.waiters()) {
    queue.push_back(cat(waiter.position(), ". ", waiter.id(), waiter.id().empty() ? "" : "  ",
                        size_of(waiter), place_of(waiter, status), " for ", fit(waiter.user(), 12),
                        ": waited ", whole_seconds(waiter.waited_ms()), ", ", state_of(waiter),
                        "  ", name_of(waiter)));
    // The other states name their cause themselves.
    if (waiter.state() == v1::Waiter::NOT_HOLDING) {
      queue.back() += "\n" + obstacle_of(waiter, status);
    }
  }
  Lines stuck;
  for (const v1::Use& use : status.waiting_for_each_other()) {
    stuck.push_back(holder_of(use));
  }
  const char* gap = compact ? "" : "\n";
  for (const std::string& section :
       {compact ? titled_list("Holders", holders, most) : "",
        titled_list("Users", lines_of_users(status), most), titled_list("Start gate", gate, most),
        titled_list("Recalled", recalls_of(list), most), titled_list("Waiting", queue, most),
        titled_list("Holders that wait for each other", stuck, most), legend()}) {
    text += section.empty() ? "" : gap + section;
  }
  return text;
}

// Draws the most detail that fits the terminal, whose last row is the cursor's.
std::string redraw(const v1::GetStatusResponse& status, const v1::ListGrantsResponse& list) {
  winsize size{};
  const int rows =
      ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_row > 1 ? size.ws_row : 24;
  std::string text = draw(status, list, false, kLongestList);
  const auto is_too_tall = [&] { return std::ranges::count(text, '\n') >= rows; };
  for (auto most = static_cast<std::size_t>(rows); most > 0 && is_too_tall(); --most) {
    text = draw(status, list, true, most);
  }
  while (is_too_tall()) {
    text.erase(text.rfind('\n', text.size() - 2) + 1);
  }
  // Line wrapping is off meanwhile, or a narrow terminal would scroll.
  return cat("\033[H\033[J\033[?7l", text, "\033[?7h");
}

}  // namespace

Result<int> show_status(const Arguments& arguments, Console& console) {
  v1::GetStatusRequest of_status;
  of_status.set_fresh(true);
  of_status.set_mine(arguments.mine);
  v1::ListGrantsRequest of_grants;
  of_grants.set_mine(arguments.mine);
  do {
    GPUADMIT_ASSIGN(const v1::GetStatusResponse status, console.daemon.call(of_status));
    if (console.json) {
      print(to_json(status, arguments.watch) + "\n");
      continue;
    }
    GPUADMIT_ASSIGN(const v1::ListGrantsResponse list, console.list(of_grants));
    print(arguments.watch && isatty(STDOUT_FILENO) == 1
              ? redraw(status, list)
              : cat(draw(status, list, false, kLongestList), arguments.watch ? "\n" : ""));
  } while (arguments.watch && os::sleep_for(std::chrono::seconds(1)));
  return kDone;
}

}  // namespace gpuadmit::cli
