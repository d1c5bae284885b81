#include "client/cli/waiting.h"

#include <unistd.h>

#include <algorithm>
#include <thread>

#include "client/cli/layout.h"
#include "client/cli/phrases.h"
#include "core/base/check.h"
#include "os/files.h"
#include "os/sleep.h"

namespace gpuadmit::cli {
namespace {

constexpr Duration kFirstWord{300};
constexpr Duration kTerminalInterval{1000};
// A thousand waiters that each listed the queue every second would be the daemon's main load.
constexpr Duration kLogInterval = std::chrono::seconds(30);

std::string at_the_gate(const v1::Grant& own, const v1::ListGrantsResponse& list) {
  for (const v1::Grant& other : list.grants()) {
    const auto is_ours = [&](const v1::GrantDevice& device) {
      return std::any_of(own.devices().begin(), own.devices().end(),
                         [&](const v1::GrantDevice& ours) { return ours.uuid() == device.uuid(); });
    };
    if (other.gate() == v1::Grant::STARTING &&
        std::any_of(other.devices().begin(), other.devices().end(), is_ours)) {
      return cat("granted; waiting at the start gate for grant ", other.id(), " ", other.label());
    }
  }
  return "granted; waiting at the start gate";
}

std::string obstacle(const v1::Waiter& waiter, const v1::GetStatusResponse& status) {
  std::vector<Bytes> available;
  for (const v1::DeviceStatus& device : status.devices()) {
    const auto& named = waiter.device_uuids();
    if (device.cause().empty() &&
        (named.empty() || std::find(named.begin(), named.end(), device.uuid()) != named.end())) {
      available.push_back(device.available_bytes() + device.blocked_bytes());
    }
  }
  if (available.size() < waiter.gpu_count()) {
    return "too few GPUs are granting";
  }
  std::ranges::sort(available, std::greater<>());
  if (const Bytes room = available[waiter.gpu_count() - 1]; room < waiter.bytes()) {
    return cat(format_size(room), " is available");
  }
  return waiter.position() > 1 ? "it fits, but is not next"
                               : "it lacks an attempt, a stream or quota";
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
      return cat("waiting for ", size_of(waiter), ", place ", waiter.position(), " of ",
                 list.waiters_size(), "; ", obstacle(waiter, status));
    }
  }
  for (const v1::Grant& grant : list.grants()) {
    if (grant.request_id() == request_id && grant.gate() == v1::Grant::WAITING) {
      return at_the_gate(grant, list);
    }
  }
  return std::string();
}

// A terminal gets one line that is kept current. A log gets a line for each change.
void narrate(Console& console, const std::string& request_id, const std::stop_token& stop) {
  constexpr std::string_view kClearLine = "\r\033[K";
  const bool terminal = isatty(STDERR_FILENO) == 1;
  std::string shown;
  for (Duration pause = kFirstWord; os::sleep_for(pause, stop);) {
    const auto found = situation(console, request_id, stop);
    const std::string line = found ? *found : "waiting for the daemon to come back";
    if (!stop.stop_requested() && !line.empty() && std::exchange(shown, line) != line) {
      std::ignore =
          os::write_all(STDERR_FILENO, terminal ? cat(kClearLine, fit("gpuadmit: " + line, 79))
                                                : cat("gpuadmit: ", printable(line), "\n"));
    }
    pause = terminal || shown.empty() ? kTerminalInterval : kLogInterval;
  }
  if (terminal && !shown.empty()) {
    std::ignore = os::write_all(STDERR_FILENO, kClearLine);
  }
}

}  // namespace

Result<v1::AcquireResponse> acquire_with_progress(Console& console, v1::AcquireRequest request,
                                                  const std::stop_token& stop) {
  std::jthread narrator;
  if ((request.wait_ms() > 0 || request.gate()) && !request.dry_run()) {
    if (request.request_id().empty()) {
      request.set_request_id(detail::random_request_id());
    }
    narrator = std::jthread([&console, id = request.request_id()](const std::stop_token& done) {
      narrate(console, id, done);
    });
  }
  return console.daemon.acquire(std::move(request), stop);
}

}  // namespace gpuadmit::cli
