// gpuadmit records, grants and events.
#include <algorithm>

#include "client/cli/commands.h"
#include "client/cli/console.h"
#include "client/cli/layout.h"
#include "client/cli/phrases.h"
#include "core/base/check.h"
#include "os/sleep.h"
#include "proto/convert.h"
#include "proto/json.h"

namespace gpuadmit::cli {
namespace {

using Rows = std::vector<std::vector<std::string>>;

constexpr Duration kFollowInterval{250};
constexpr std::uint32_t kFollowedFromBefore = 10;

std::string notes_on(const v1::Grant& grant) {
  std::vector<std::string> notes;
  if (const std::string yielding = yielding_of(grant); !yielding.empty()) {
    notes.push_back(yielding);
  }
  if (grant.has_limit_bytes()) {
    notes.emplace_back(grant.enforced() ? "enforced" : "enforce:pending");
  }
  if (grant.gate() != v1::Grant::NONE && grant.gate() != v1::Grant::READY) {
    notes.push_back("gate:" + lowercase(v1::Grant::Gate_Name(grant.gate())));
  }
  if (!grant.cgroup().empty()) {
    notes.emplace_back(grant.cgroup_seen() ? "cgroup" : "cgroup:pending");
  }
  if (!grant.pods().empty()) {
    notes.push_back(cat("pods:", grant.pods_size()));
  }
  if (grant.has_ttl_ms()) {
    notes.push_back(grant.overdue() ? "overdue" : "lease:" + whole_seconds(grant.expires_in_ms()));
  }
  if (grant.has_max_time_ms() && !grant.has_recall()) {
    const std::uint64_t end = grant.created_unix_ms() + grant.max_time_ms();
    notes.push_back("ends:" + whole_seconds(saturating_sub(end, unix_ms_now())));
  }
  return join(notes, " ");
}

// "20.0G", which --mem would read back.
std::string short_size(Bytes bytes) {
  const std::string text = format_size(bytes);
  const std::size_t gap = text.find(' ');
  return text.substr(0, gap) + text[gap + 1];
}

// "3h" for 3h59m
std::string short_time(std::uint64_t ms) {
  const std::string text = whole_seconds(ms);
  return text.substr(0, text.find_first_not_of("0123456789") + 1);
}

// Ends the row of a grant or a waiter. Notes share the last column, since most rows have none.
template <class Message>
std::vector<std::string> with_holder(std::vector<std::string> row, const Message& message,
                                     const std::string& notes = "") {
  row.insert(row.end(), {message.user(), message.has_pid() ? cat(message.pid()) : "-",
                         name_of(message) + (notes.empty() ? "" : cat(" [", notes, "]"))});
  return row;
}

// Of rows from with_holder(). It leaves the pids out if that saves lines; `status` shows them too.
std::string table_of_holders(Rows rows) {
  const std::string whole = table(rows, terminal_columns());
  for (std::vector<std::string>& row : rows) {
    row.erase(row.end() - 2);
  }
  const std::string narrow = table(rows, terminal_columns());
  return std::ranges::count(narrow, '\n') < std::ranges::count(whole, '\n') ? narrow : whole;
}

std::string grants_table(const v1::ListGrantsResponse& list) {
  Rows rows = {
      {"ID", "GPU", ">GRANTED", ">USED", ">PEAK", ">AGE", ">IDLE", "USER", ">PID", "LABEL"}};
  for (const v1::Grant& grant : list.grants()) {
    Bytes used = 0;
    Bytes peak = 0;
    bool shown_elsewhere = !grant.devices().empty();
    for (const v1::GrantDevice& device : grant.devices()) {
      used = std::max(used, device.used_bytes());
      peak = std::max(peak, device.peak_bytes());
      shown_elsewhere = shown_elsewhere && !device.use_shown_in().empty();
    }
    rows.push_back(
        with_holder({grant.id(), ordinals_of(grant), short_size(grant.bytes()),
                     shown_elsewhere ? "in " + grant.devices(0).use_shown_in() : short_size(used),
                     shown_elsewhere ? "-" : short_size(peak),
                     short_time(saturating_sub(unix_ms_now(), grant.created_unix_ms())),
                     grant.has_idle_for_ms() ? short_time(grant.idle_for_ms()) : "-"},
                    grant, notes_on(grant)));
  }
  return rows.size() == 1 ? "no grants\n" : table_of_holders(std::move(rows));
}

std::string waiters_table(const v1::ListGrantsResponse& list) {
  Rows rows = {{">PLACE", "ID", ">WANTS", ">PRIO", ">WAITED", "STATE", "USER", ">PID", "LABEL"}};
  for (const v1::Waiter& waiter : list.waiters()) {
    const bool will_step_aside =
        waiter.state() == v1::Waiter::HOLDING && waiter.has_steps_aside_in_ms();
    rows.push_back(with_holder(
        {cat(waiter.position()), waiter.id(), size_of(waiter), cat(waiter.priority()),
         short_time(waiter.waited_ms()),
         will_step_aside ? cat("holding ", short_time(waiter.steps_aside_in_ms()), " more")
                         : state_of(waiter)},
        waiter));
  }
  return rows.size() == 1 ? "" : "\n" + table_of_holders(std::move(rows));
}

std::string lines_of(const v1::ListEventsResponse& list) {
  constexpr std::size_t kKindWidth = 16;
  std::string text;
  for (const v1::Event& event : list.events()) {
    std::string kind = v1::Event::Kind_Name(event.kind());
    kind.resize(kKindWidth, ' ');
    text += cat(local_time(event.time_unix_ms()), "  ", kind, printable(event.message()), "\n");
    for (const v1::Use& use : event.uses()) {
      text += cat("    beside ", format_size(use.bytes()), " ",
                  lowercase(v1::Use::Kind_Name(use.kind())), ": ", describe(from_api(use)), "\n");
    }
  }
  return text;
}

}  // namespace

Result<int> show_records(const Arguments& arguments, Console& console) {
  v1::ListRecordsRequest request;
  request.set_device(arguments.device);
  request.set_all(arguments.all);
  GPUADMIT_ASSIGN(const v1::ListRecordsResponse list, console.list(request));
  Rows rows = {{">GPU", "MODEL", "CLASS", ">CAPACITY", ">DRIVER", ">GRANTABLE", ">GEN", ">START",
                "STATUS", "UUID"}};
  std::string causes;
  for (const v1::GpuBackendDeviceStartupRecord& record : list.records()) {
    const v1::DeviceResourceProfile& profile = record.resource_profile();
    const v1::MemoryManagerInstallation& installation = record.memory_manager_installation();
    rows.push_back({cat(record.device_ordinal()),
                    record.has_model_name() ? record.model_name() : "-", profile.class_(),
                    format_size(record.capacity_bytes()), format_size(profile.driver_bytes()),
                    format_size(profile.grantable_bytes()), cat(record.device_health_generation()),
                    cat(record.backend_health_generation()),
                    v1::MemoryManagerInstallation::Status_Name(installation.status()),
                    record.has_uuid() ? record.uuid() : "-"});
    if (!installation.cause().empty()) {
      causes += cat("GPU ", record.device_ordinal(), ": ", printable(installation.cause()), "\n");
    }
  }
  console.show(list, table(rows, SIZE_MAX) + causes);
  return kDone;
}

Result<int> show_grants(const Arguments& arguments, Console& console) {
  GPUADMIT_TRY(console.fresh_status());
  v1::ListGrantsRequest request;
  request.set_mine(arguments.mine);
  GPUADMIT_ASSIGN(const v1::ListGrantsResponse list, console.list(request));
  const std::string recalls = titled_list("\nRecalled", recalls_of(list), SIZE_MAX);
  console.show(list, grants_table(list) + recalls + waiters_table(list));
  return kDone;
}

Result<int> show_events(const Arguments& arguments, Console& console) {
  v1::ListEventsRequest request;
  request.set_device(arguments.device);
  request.set_last(
      arguments.last.value_or(arguments.follow && !arguments.since ? kFollowedFromBefore : 0));
  if (arguments.since) {
    request.set_since_unix_ms(unix_ms_before_now(*arguments.since));
  }
  if (!arguments.follow) {
    GPUADMIT_ASSIGN(const v1::ListEventsResponse list, console.list(request));
    console.show(list, lines_of(list));
    return kDone;
  }
  do {
    GPUADMIT_ASSIGN(const v1::ListEventsResponse list,
                    console.list(request, {.restart_wait = kForever}));
    if (!list.events().empty()) {
      print(console.json ? to_json(list, true) + "\n" : lines_of(list));
      request.set_after_sequence(list.events().rbegin()->sequence());
    }
    request.clear_last();
  } while (os::sleep_for(kFollowInterval));
  return kDone;
}

}  // namespace gpuadmit::cli
