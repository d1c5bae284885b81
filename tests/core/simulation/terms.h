// What the auditor is told: requests, recalls, plans and grants, in terms of its own.
#pragma once

#include <bit>
#include <map>
#include <optional>

#include "tests/core/simulation/book.h"

namespace audit {

using Time = std::int64_t;     // milliseconds
using GpuSet = std::uint32_t;  // a bit for each ordinal

inline constexpr GpuSet kAnyGpu = ~GpuSet{0};

inline constexpr Time kLateAfter = 10'000;
inline constexpr std::uint32_t kOvertakesToFront = 32;

template <class Value>
std::optional<Value> take(std::map<Id, Value>& from, Id key) {
  const auto node = from.extract(key);
  return node.empty() ? std::nullopt : std::optional(node.mapped());
}

inline std::uint32_t count(GpuSet set) { return static_cast<std::uint32_t>(std::popcount(set)); }
inline bool has(GpuSet set, std::size_t gpu) { return (set >> gpu & 1U) != 0; }

// The numbers of these enums are those of the API.
enum class Reason {
  kMemory = 1,
  kNever,
  kAttempts,
  kStreams,
  kQueuedAhead,
  kQueueFull,
  kElapsed,
  kUnavailable,
  kQuota,
  kEnded,
  kClosing,
  kDeadlock
};
enum class Gate { kNone = 1, kWaiting, kStarting, kReady, kTimedOut };
enum class End { kReleased = 1, kExited, kExpired, kFaulted, kReset, kAbandoned = 7 };

struct Ask {
  std::uint32_t user = 0;
  Id process = 0;
  bool adopt = false;
  Bytes least = 0;
  Bytes most = 0;
  GpuSet named = 0;  // 0: any
  std::uint32_t capability = 0;
  std::uint32_t gpus = 1;
  std::uint32_t processes = 0;
  std::uint32_t streams = 1;
  std::int32_t priority = 0;
  bool pack = false;
  bool dry_run = false;
  Time gate_timeout = 0;
  Time ttl = 0;
  Id request_id = 0;
  Lineage ancestors{};
  bool encloses = false;
  bool refuses_deadlock = false;
  bool preemptible = false;
  Time grace = 30'000;
  Time linger = 0;
  Id label = 0;
  Id requeues = 0;
  Time max_time = 0;  // 0: none
  // The auditor sets these two.
  bool spares_equals = false;
  Id grows = 0;
};

struct Idle {
  Bytes keep = 0;
  bool can_stop = false;
  int worth = 0;
};

using Yields = std::map<Id, Bytes>;  // what each grant is to keep

// What the ledger means to do for a waiter, which goes by its first call.
struct Plan {
  Id waiter = 0;
  std::uint64_t number = 0;
  GpuSet gpus = 0;
  Yields yields;
};

struct Recall {
  Id waiter = 0;  // 0: the grant must end, whoever waits
  Bytes keep = 0;
  Time deadline = 0;
  bool preempts = false;
};

struct Bounds {
  std::size_t waiters = 0;
  Bytes quota_of_user_0 = 0;  // the others have none
  Time hold = 0;              // 0: for ever
};

// What the ledger shows of a grant.
struct Shown {
  Id id = 0;
  Bytes bytes = 0;
  GpuSet gpus = 0;
  Gate gate = Gate::kNone;
  bool overdue = false;
  bool lingers = false;
  bool idle = false;
  bool recalled = false;
  bool late = false;
  friend bool operator==(const Shown&, const Shown&) = default;
};

}  // namespace audit
