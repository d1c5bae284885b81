// Whose grants a waiter is waiting for.
#pragma once

#include "core/schedule/queue.h"
#include "core/schedule/snapshot.h"

namespace gpuadmit::core {

// On each device where the waiter does not fit, holders are let stay for as long as it would still
// fit: its own, then those that passed it, then the rest, each from the smallest. These are the
// grants of the holders that are left over.
std::vector<const Grant*> blocking_grants(const Snapshot& snapshot, const Waiter& waiter);

// Whether the asker's holder would be left over, if it came last among its kind. So a waiter that
// needs either of two holders to end waits for both.
bool waits_for(const Snapshot& snapshot, const Waiter& waiter, const Demand& asker);

// Whether only the end of its own holder's grants could serve the waiter. With `enclosing_only`,
// just the grants that outlast the waiter's process count.
bool waits_for_itself(const Snapshot& snapshot, const Waiter& waiter, bool enclosing_only = false);

// Whether the growth, which is not in the queue yet, and those that wait there would each need
// another's grant to end. Returns one of those others, or null.
const Grant* deadlocked_growth(const Snapshot& snapshot, const Queue& queue, const Waiter& growth);

// The grants of holders that each wait, and none of which can be served until another of them
// gives memory back.
std::vector<const Grant*> waiting_for_each_other(const Snapshot& snapshot, const Waiters& waiters);

}  // namespace gpuadmit::core
