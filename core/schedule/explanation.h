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
  std::vector<Use> would_recall;  // largest first, each with the bytes that it would give back
};

DetailedRefusal explain(const Snapshot& snapshot, const Queue& queue, const Waiter& waiter,
                        const Decision& decision, Instant now);
// Tells a request that did not wait what waiting would recall.
void add_would_recall(const GrantTable& grants, const std::vector<Yield>& yields,
                      DetailedRefusal& refusal);
// Also for a grant that lingers, which has ended for its holder.
Refusal ended_refusal(const GrantTable& grants, const RequestLog& log, GrantId id);
Refusal closing_refusal();
Decision unstorable(const Error& error);
// For a growth that would wait for this grant, whose own growth waits.
Decision deadlock_with(const Grant& other);

// Nothing where the waiter never steps aside.
std::optional<Duration> steps_aside_in(const Waiter& waiter, const Limits& limits, Instant now);

}  // namespace gpuadmit::core
