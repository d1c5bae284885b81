// Who may pass whom. A waiter that holds may be passed only if it would still fit beside all that
// passed it, by a holder that it is waiting for, or by a request that it could preempt.
#pragma once

#include "core/schedule/plans.h"

namespace gpuadmit::core {

// Asking every waiter ahead for each request would make a pass over the queue quadratic. So each
// device lists the waiters that need it with the room that they leave, and most requests are
// answered by the least of those rooms. The lists reach only as far down the queue as is needed.
class QueueRule {
 public:
  QueueRule(const Snapshot& snapshot, const Waiters& waiters, const Plans& plans)
      : snapshot_(snapshot), waiters_(waiters), plans_(plans) {}

  // Call it after any change to the snapshot.
  void refresh();
  void note_arrival(const Waiter& waiter);
  void note_leaving(const Waiter& waiter);

  [[nodiscard]] bool holds(const Waiter& waiter) const;
  // The waiter's hold as it is at this time, if that has changed.
  [[nodiscard]] std::optional<Hold> next_hold(const Waiter& waiter, Instant now) const;
  // A waiter that the addition may not pass, or null. All but its last device have passed before.
  [[nodiscard]] const Waiter* delayed_by(const Addition& addition) const;
  // A waiter whose plan counts on what the addition would take, or else delayed_by().
  [[nodiscard]] const Waiter* blocker(const Addition& addition) const;

 private:
  struct Entry {
    const Waiter* waiter = nullptr;
    Room room;
  };
  struct List {
    std::vector<Entry> entries;
    Room least{kMaxBytes, kMaxBytes};
    std::size_t likeliest = 0;  // the entry with the least room, or the last that blocked
  };

  [[nodiscard]] bool is_listed(Rank rank) const { return last_listed_ && !(*last_listed_ < rank); }
  bool list_more(std::size_t count, Rank rank) const;
  void list(const Waiter& waiter) const;
  [[nodiscard]] const Waiter* listed_blocker(const Addition& addition) const;
  [[nodiscard]] bool blocks(const Waiter& waiter, const Addition& addition) const;

  const Snapshot& snapshot_;
  const Waiters& waiters_;
  const Plans& plans_;
  // For each device, by how many more devices the waiters fit on than they need.
  mutable std::map<const Device*, std::vector<List>> lists_;
  mutable std::optional<Rank> last_listed_;
};

}  // namespace gpuadmit::core
