// A request, and the waiter or grant that it becomes.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/base/process.h"
#include "core/device/record.h"
#include "core/grants/ending.h"

namespace gpuadmit::core {

// On a clock that runs from boot, so it keeps its meaning through a restart of the daemon.
using Instant = std::chrono::steady_clock::time_point;

// Ids and arrivals carry the backend generation above a counter, so none is ever used twice and
// later ones are larger.
enum class GrantId : std::uint64_t {};
enum class Arrival : std::uint64_t {};
inline constexpr unsigned kCounterBits = 40;

// "3-17": backend generation 3, its 17th grant.
std::string format_grant_id(GrantId id);
Result<GrantId> parse_grant_id(std::string_view text);

// Names one call that is owed an answer.
enum class CallId : std::uint64_t {};

struct Owner {
  std::uint32_t uid = 0;
  std::string user;
  bool contained = false;  // called from another PID namespace
};

struct Request {
  Owner owner;
  std::optional<ProcessId> process;  // nothing: bound only to its lease
  std::string process_name;
  bool adopt = false;

  Bytes min_bytes = 0;
  Bytes max_bytes = 0;
  std::vector<DeviceId> devices;  // empty: any
  std::optional<Capability> min_capability;
  std::uint32_t gpu_count = 1;
  std::uint32_t processes = 0;
  std::uint32_t streams = 1;
  std::int32_t priority = 0;
  bool pack = false;
  bool dry_run = false;
  std::optional<Duration> gate_timeout;  // nothing: no gate
  std::optional<Duration> ttl;
  std::string label;
  std::string request_id;
  std::uint64_t fingerprint = 0;  // of what a repeat of the request id must leave unchanged
};

// A place in the queue's order: by priority, then arrival.
struct Rank {
  std::int32_t priority = 0;
  Arrival arrival{};
  friend bool operator<(const Rank& a, const Rank& b) {
    return a.priority != b.priority ? a.priority > b.priority : a.arrival < b.arrival;
  }
};

// A grant's part of one device.
struct GrantDevice {
  DeviceId device;
  std::uint32_t ordinal = 0;
  std::uint32_t lane = 0;
  std::uint64_t generation = 0;
  Bytes used_bytes = 0;
  Bytes peak_bytes = 0;
};

// The numbers are those of the API and the store.
enum class Gate { kNone = 1, kWaiting, kStarting, kReady, kTimedOut };
struct EndCause {
  EndReason reason = EndReason::kReleased;
  std::string detail;
};

struct Grant {
  GrantId id{};
  Request request;
  Arrival arrival{};
  Bytes bytes = 0;  // on each part
  std::vector<GrantDevice> devices;
  Instant created;
  std::optional<Instant> lease_deadline;
  bool overdue = false;
  Gate gate = Gate::kNone;
  std::optional<Instant> gate_deadline;
  std::optional<EndCause> ending;

  [[nodiscard]] Rank rank() const { return {request.priority, arrival}; }
};

struct Waiter {
  struct Call {
    CallId call_id{};
    Instant deadline;
    bool waits = false;  // otherwise it is here only until a sample arrives
  };

  Request request;
  Arrival arrival{};
  GrantId first_later_grant{};
  Instant since;
  // More than one where a request id was repeated. None after a restart, until its client retries.
  std::vector<Call> calls;
  std::optional<Instant> patience;  // until when it prefers a sample to a lesser answer
  bool stored = false;

  [[nodiscard]] Rank rank() const { return {request.priority, arrival}; }
  [[nodiscard]] bool passed_by(const Grant& grant) const {
    return grant.id >= first_later_grant && rank() < grant.rank();
  }
};

// Its message is such as "its process exited", with the detail if there is one.
Ending ending_of(const EndCause& cause);

}  // namespace gpuadmit::core
