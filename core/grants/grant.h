// A grant, and the states that it goes through.
#pragma once

#include <functional>
#include <tuple>

#include "core/account/holder.h"
#include "core/base/time.h"
#include "core/device/device_status.h"
#include "core/grants/ending.h"
#include "core/grants/request.h"

namespace gpuadmit::core {

// Ids and arrivals carry the backend generation above a counter, so none is ever used twice and
// later ones are larger.
enum class GrantId : std::uint64_t {};
enum class Arrival : std::uint64_t {};
inline constexpr unsigned kCounterBits = 40;

// "3-17": backend generation 3, its 17th grant.
std::string format_grant_id(GrantId id);
Result<GrantId> parse_grant_id(std::string_view text);

// "w3-17": a waiter goes by its arrival.
std::string format_waiter_id(Arrival arrival);
Result<Arrival> parse_waiter_id(std::string_view text);

// A place in the queue's order: by priority, then turn, then arrival.
struct Rank {
  std::int32_t priority = 0;
  Arrival arrival{};
  double turn = 0;  // 0 without fair share
  friend bool operator<(const Rank& a, const Rank& b) {
    return std::tie(b.priority, a.turn, a.arrival) < std::tie(a.priority, b.turn, b.arrival);
  }
  friend bool operator==(const Rank&, const Rank&) = default;
};

// A grant's part of one device. The use and the peak are those of its holder.
struct GrantDevice {
  DeviceId device;
  std::uint32_t ordinal = 0;
  std::uint32_t lane = 0;
  std::uint64_t generation = 0;
  Bytes used_bytes = 0;
  Bytes peak_bytes = 0;
};

// The numbers are stored. Up to kTimedOut, they are those of Grant.Gate in the API.
enum class GrantState { kUngated = 1, kAtGate, kStarting, kReady, kTimedOut, kEnded, kLingering };
enum class GrantEvent { kGateOpened, kMarkedReady, kGateTimedOut, kHolderLeft, kEnded };

// Nothing where the event has no effect in that state.
std::optional<GrantState> next_state(GrantState state, GrantEvent event);

struct EndCause {
  EndReason reason = EndReason::kReleased;
  std::string detail;
};

// Its message is such as "its process exited", with the detail if there is one.
Ending ending_of(const EndCause& cause);

// `id` is that of the request's grant.
inline Holder holder_of(const Request& request, GrantId id) {
  if (request.process) {
    return ProcessTree{*request.process};
  }
  return request.cgroup.empty() ? Lease{static_cast<std::uint64_t>(id)}
                                : Holder(Cgroup{request.cgroup});
}

Claim claim_of(const Request& request, GrantId id);

// The limit that a holder keeps in its own processes, as it has reported it. No decision rests on
// it.
struct ReportedLimit {
  Bytes bytes = 0;  // 0: none
  bool attached = false;
  friend bool operator==(const ReportedLimit&, const ReportedLimit&) = default;
};

// What a holder would give back while it is idle.
struct Idle {
  Bytes keep_bytes = 0;
  bool can_stop = false;  // always so where it would keep nothing
  double worth = 0;
  friend bool operator==(const Idle&, const Idle&) = default;
};

// How long after a recall's deadline its holder is late.
inline constexpr Duration kLateAfter = std::chrono::seconds(10);

// The numbers are those of the API and the store.
enum class RecallCause { kWaiter = 1, kTimeLimit, kAsked };

struct Recall {
  Bytes keep_bytes = 0;  // 0: the grant is to end
  Instant deadline;
  Arrival waiter_arrival{};
  Use waiter;
  bool preempts = false;  // otherwise its holder may decline
  RecallCause cause = RecallCause::kWaiter;
};

// When a grant's holder last used its GPUs.
struct Activity {
  Instant used_at = kNever;  // kNever: it counts as at work until the next sample
  bool rests = false;        // that was so long ago that it is worth storing
  bool made_idle = false;    // the grant is idle for that reason alone
};

struct Grant {
  GrantId id{};
  Request request;
  Arrival arrival{};
  Bytes bytes = 0;  // on each device
  std::vector<GrantDevice> devices;
  Instant created;
  GrantState state = GrantState::kUngated;
  Instant state_deadline = kNever;
  Instant lease_deadline = kNever;
  EndCause end_cause;  // in the state kEnded
  ReportedLimit limit;
  std::optional<Idle> idle;
  std::optional<Recall> recall;
  Instant late_deadline = kNever;
  std::uint64_t recall_count = 0;
  std::optional<GrantId> origin;  // the first of the lingering grants that it descends from
  std::uint32_t former_pid = 0;   // while it lingers, to show
  double turn = 0;                // of the waiter that it was
  Bytes refused_bytes = 0;        // the most that its limit has kept it from having
  Activity activity;
  bool failed = false;             // its holder has said that its job failed
  bool shared_its_holder = false;  // with another grant on a device, so its peak is not its own

  [[nodiscard]] Rank rank() const { return {request.priority, arrival, turn}; }
  [[nodiscard]] Holder holder() const { return holder_of(request, id); }
  [[nodiscard]] bool ended() const { return state == GrantState::kEnded; }
  [[nodiscard]] bool lingers() const { return state == GrantState::kLingering; }
  [[nodiscard]] bool late() const { return recall && late_deadline == kNever; }
  // It is recalled whatever any waiter does.
  [[nodiscard]] bool must_end() const { return recall && recall->cause != RecallCause::kWaiter; }
  [[nodiscard]] Instant time_limit() const {
    return request.max_time_ms ? created + clamp_span(*request.max_time_ms) : kNever;
  }
  // The queue takes a successor for as old as the grant that it took over.
  [[nodiscard]] GrantId seniority() const { return origin.value_or(id); }
  // Its lease has run out, but its process or cgroup lives.
  [[nodiscard]] bool overdue() const { return request.ttl && lease_deadline == kNever && !ended(); }
  [[nodiscard]] Use use() const;
};

// A request as a Use of `bytes`, without a grant id.
Use use_of(const Request& request, Bytes bytes);

// Picks the grants that are left in a what-if.
using Stays = std::function<bool(const Grant&)>;

}  // namespace gpuadmit::core
