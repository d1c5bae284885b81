#include "client/cli/waiting.h"

#include <unistd.h>

#include <algorithm>
#include <thread>

#include "client/cli/layout.h"
#include "client/cli/phrases.h"
#include "client/requests.h"
#include "core/base/check.h"
#include "os/sleep.h"

namespace gpuadmit::cli {
namespace {

constexpr Duration kFirstReport{300};
constexpr Duration kTerminalInterval{1000};
// A thousand waiters that each listed the queue every second would be the daemon's main load.
constexpr Duration kLogInterval = std::chrono::seconds(30);

// The grant that is starting on one of its GPUs, or else the first that waits to start on one.
std::string gate_blocker(const v1::Grant& own, const v1::ListGrantsResponse& list) {
  for (const v1::Grant::Gate gate : {v1::Grant::STARTING, v1::Grant::WAITING}) {
    for (const v1::Grant& other : list.grants()) {
      if (other.gate() == gate && other.id() != own.id() &&
          std::ranges::find_first_of(own.devices(), other.devices(), {}, &v1::GrantDevice::uuid,
                                     &v1::GrantDevice::uuid) != own.devices().end()) {
        return cat("grant ", other.id(), " ", holder_of(other));
      }
    }
  }
  return "another grant";
}

// Empty where the request does not wait.
Result<std::string> situation(Console& console, const std::string& request_id,
                              const std::stop_token& stop) {
  const detail::CallOptions options{stop, Duration::zero()};
  GPUADMIT_ASSIGN(const v1::ListGrantsResponse list,
                  console.list(v1::ListGrantsRequest(), options));
  for (const v1::Waiter& waiter : list.waiters()) {
    if (waiter.request_id() == request_id) {
      GPUADMIT_ASSIGN(const auto status, console.daemon.call(v1::GetStatusRequest(), options));
      return cat("waiting for ", size_of(waiter), place_of(waiter, status), ", place ",
                 waiter.position(), " of ", list.waiters_size(), "; ", obstacle_of(waiter, status));
    }
  }
  for (const v1::Grant& grant : list.grants()) {
    if (grant.request_id() == request_id && grant.gate() == v1::Grant::WAITING) {
      return "granted; waiting at the start gate for " + gate_blocker(grant, list);
    }
  }
  return std::string();
}

// A terminal gets one line that is kept current. A log gets a line for each change.
void report_progress(Console& console, const std::string& request_id, const std::stop_token& stop) {
  constexpr std::string_view kClearLine = "\r\033[K";
  const bool terminal = isatty(STDERR_FILENO) == 1;
  std::string shown;
  for (Duration pause = kFirstReport; os::sleep_for(pause, stop);) {
    const auto found = situation(console, request_id, stop);
    const std::string line = found ? *found : "waiting for the daemon to come back";
    if (!stop.stop_requested() && !line.empty() && std::exchange(shown, line) != line) {
      write_in_passing(terminal ? cat(kClearLine, fit("gpuadmit: " + line, 79))
                                : cat("gpuadmit: ", printable(line), "\n"));
    }
    pause = terminal || shown.empty() ? kTerminalInterval : kLogInterval;
  }
  if (terminal && !shown.empty()) {
    write_in_passing(std::string(kClearLine));
  }
}

// Gives back a grant that still waits at the gate, and puts a refusal in its place.
Status give_up_at_gate(Console& console, const AcquireRequest& request,
                       v1::AcquireResponse& response) {
  const v1::Grant grant = response.grant();
  const auto list = console.list(v1::ListGrantsRequest(), {.restart_wait = Duration::zero()});
  // A repeated request id can return the grant of another `run`, which goes on waiting.
  if (!request.encloses_command || grant.bound_to_caller()) {
    if (const auto released = console.daemon.release(grant.id()); !released) {
      return prefixed(cat("grant ", grant.id(), " could not be given back"), released.error());
    }
  }
  v1::Refusal& refusal = *response.mutable_refusal();
  refusal.set_reason(v1::Refusal::WAIT_ELAPSED);
  refusal.set_waiting_can_help(true);
  refusal.set_message(cat("waited ", format_duration(request.wait), ", and ",
                          gate_blocker(grant, list ? *list : v1::ListGrantsResponse()),
                          " is still ahead at the start gate"));
  return Done{};
}

}  // namespace

Result<v1::AcquireResponse> acquire_with_progress(Console& console, const Arguments& arguments,
                                                  AcquireRequest request,
                                                  const std::stop_token& stop) {
  request.wait = arguments.wait.value_or(request.wait);
  GPUADMIT_ASSIGN(v1::AcquireRequest message, detail::to_api(detail::fields_of(request)));
  message.set_dry_run(arguments.dry_run);
  std::jthread reporter;
  if ((message.wait_ms() > 0 || request.gate) && !arguments.dry_run) {
    if (request.request_id.empty()) {
      message.set_request_id(detail::random_request_id());
    }
    reporter = std::jthread(
        [&](const std::stop_token& done) { report_progress(console, message.request_id(), done); });
  }
  auto response = console.daemon.acquire(message, stop, arguments.wait.has_value());
  if (!response) {
    return with_flag(response.error());
  }
  if (const v1::Grant& grant = response->grant();
      grant.gate() == v1::Grant::WAITING && !grant.has_recall() && !arguments.dry_run) {
    GPUADMIT_TRY(give_up_at_gate(console, request, *response));
  }
  return response;
}

}  // namespace gpuadmit::cli
