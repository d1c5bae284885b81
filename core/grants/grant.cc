#include "core/grants/grant.h"

#include <array>

#include "core/base/cgroups.h"
#include "core/base/check.h"

namespace gpuadmit::core {
namespace {

constexpr std::uint64_t kCounterMask = (std::uint64_t{1} << kCounterBits) - 1;

struct Transition {
  GrantState from;
  GrantEvent event;
  GrantState to;
};

constexpr auto kTransitions = std::to_array<Transition>({
    {GrantState::kAtGate, GrantEvent::kGateOpened, GrantState::kStarting},
    {GrantState::kAtGate, GrantEvent::kMarkedReady, GrantState::kReady},
    {GrantState::kStarting, GrantEvent::kMarkedReady, GrantState::kReady},
    {GrantState::kStarting, GrantEvent::kGateTimedOut, GrantState::kTimedOut},
    {GrantState::kTimedOut, GrantEvent::kMarkedReady, GrantState::kReady},
    {GrantState::kUngated, GrantEvent::kHolderLeft, GrantState::kLingering},
    {GrantState::kAtGate, GrantEvent::kHolderLeft, GrantState::kLingering},
    {GrantState::kStarting, GrantEvent::kHolderLeft, GrantState::kLingering},
    {GrantState::kReady, GrantEvent::kHolderLeft, GrantState::kLingering},
    {GrantState::kTimedOut, GrantEvent::kHolderLeft, GrantState::kLingering},
    {GrantState::kLingering, GrantEvent::kEnded, GrantState::kEnded},
    {GrantState::kUngated, GrantEvent::kEnded, GrantState::kEnded},
    {GrantState::kAtGate, GrantEvent::kEnded, GrantState::kEnded},
    {GrantState::kStarting, GrantEvent::kEnded, GrantState::kEnded},
    {GrantState::kReady, GrantEvent::kEnded, GrantState::kEnded},
    {GrantState::kTimedOut, GrantEvent::kEnded, GrantState::kEnded},
});

std::string_view phrase(EndReason reason) {
  switch (reason) {
    case EndReason::kReleased:
      return "it was released";
    case EndReason::kProcessExited:
      return "its process exited";
    case EndReason::kLeaseExpired:
      return "its lease expired";
    case EndReason::kDeviceFaulted:
      return "its GPU faulted";
    case EndReason::kDeviceReset:
      return "its GPU was reset";
    case EndReason::kRebooted:
      return "the host was rebooted";
    case EndReason::kAbandoned:
      return "its caller had gone";
    case EndReason::kCgroupRemoved:
      return "its cgroup was removed";
    case EndReason::kUnknown:
      break;
  }
  return "it ended";
}

}  // namespace

Claim claim_of(const Request& request, GrantId id) {
  Claim claim{holder_of(request, id), request.processes, request.adopt};
  for (const std::string& pod : request.pods) {
    claim.more_cgroups.push_back(cgroup_of_pod(pod));
  }
  return claim;
}

std::string format_grant_id(GrantId id) {
  const auto number = static_cast<std::uint64_t>(id);
  return cat(number >> kCounterBits, "-", number & kCounterMask);
}

Result<GrantId> parse_grant_id(std::string_view text) {
  const std::string_view id = trim(text);
  if (const std::size_t dash = id.find('-'); dash != std::string_view::npos) {
    const auto generation = parse_integer<std::uint64_t>(id.substr(0, dash));
    const auto counter = parse_integer<std::uint64_t>(id.substr(dash + 1));
    if (generation && counter && *generation >> (63 - kCounterBits) == 0 &&
        *counter <= kCounterMask) {
      return GrantId{(*generation << kCounterBits) | *counter};
    }
  }
  return invalid(
      quote(text), " is not a grant id, which looks like 3-17",
      id.starts_with('w') ? "; to take a waiter from the queue, use `gpuadmit cancel`" : "");
}

std::string format_waiter_id(Arrival arrival) {
  return "w" + format_grant_id(static_cast<GrantId>(arrival));
}

Result<Arrival> parse_waiter_id(std::string_view text) {
  const std::string id = lowercase(trim(text));
  if (const Result<GrantId> number = parse_grant_id(id.substr(id.starts_with('w') ? 1 : 0));
      number && id.starts_with('w')) {
    return static_cast<Arrival>(*number);
  }
  return invalid(quote(text), " is not a waiter's id, which looks like w3-17",
                 parse_grant_id(text) ? "; to stop a grant's job, use `gpuadmit recall`" : "");
}

std::optional<GrantState> next_state(GrantState state, GrantEvent event) {
  for (const Transition& one : kTransitions) {
    if (one.from == state && one.event == event) {
      return one.to;
    }
  }
  return std::nullopt;
}

Use use_of(const Request& request, Bytes bytes) {
  const std::string& bound = request.cgroup.empty() ? request.process_name : request.cgroup;
  return {UseKind::kGranted, bytes, request.process ? request.process->pid : 0, request.owner.user,
          request.label.empty() ? bound : request.label};
}

Use Grant::use() const {
  Use use = use_of(request, bytes);
  use.grant_id = format_grant_id(id);
  use.pid = lingers() ? former_pid : use.pid;
  return use;
}

Ending ending_of(const EndCause& cause) {
  return {cause.reason, cat(phrase(cause.reason), cause.detail.empty() ? "" : ": ", cause.detail)};
}

}  // namespace gpuadmit::core
