// The words and the arithmetic of each refusal.
#pragma once

#include "core/schedule/placement.h"

namespace gpuadmit::core {

struct WaiterAhead {
  Use waiter;
  std::vector<Use> blocking_grants;  // largest first
  std::optional<Duration> steps_aside_in;
};

// Refusal's layout is part of the C++ library's binary interface, so new members go here.
struct DetailedRefusal : Refusal {
  std::optional<WaiterAhead> waiter_ahead;
};

DetailedRefusal explain(const Snapshot& snapshot, const Queue& queue, const Waiter& waiter,
                        const Decision& decision, Instant now);
Refusal ended_refusal(const RequestLog& log, GrantId id);
Refusal closing_refusal();
Decision unstorable(const Error& error);

// Nothing where the waiter never steps aside.
std::optional<Duration> steps_aside_in(const Waiter& waiter, const Limits& limits, Instant now);

}  // namespace gpuadmit::core
