// The order within a priority under fair share. A waiter's turn is what its user has been granted
// lately, with what that user's earlier waiters will add. Without fair share every turn is 0.
#pragma once

#include "core/schedule/queue_rule.h"

namespace gpuadmit::core {

// So that nobody starves, a user's next waiter goes to the front once so many later requests of
// other users have been granted on GPUs that it could use.
inline constexpr std::uint32_t kMostOvertaken = 32;
// Holding moves the order too, so while anyone waits it is worked out at least this often.
inline constexpr Duration kTurnInterval = std::chrono::minutes(1);

class Turns {
 public:
  Turns(const Limits& limits, const FairShare& shares, Queue& queue, const QueueRule& rule)
      : limits_(limits), shares_(shares), queue_(queue), rule_(rule) {}

  // For a waiter that is not in the queue yet. It goes behind its user's others.
  [[nodiscard]] double turn_of(const Request& request, Instant now) const;
  void note_arrival(const Waiter& waiter);
  // Gives every waiter its turn. Refresh the queue's rule after it.
  void reorder(Instant now);
  // Call it when the waiter has been granted these devices.
  void note_grant(const Waiter& granted, const std::vector<Device*>& devices, GrantId next_grant);

 private:
  // One user's waiters of one priority.
  static std::uint64_t line_of(const Request& request) {
    return std::uint64_t{request.owner.uid} << 32U | static_cast<std::uint32_t>(request.priority);
  }
  void count_overtaken(const Waiter& granted, const std::vector<Device*>& devices);

  const Limits& limits_;
  const FairShare& shares_;
  Queue& queue_;
  const QueueRule& rule_;
  std::unordered_map<std::uint64_t, double> next_turns_;  // by line
};

}  // namespace gpuadmit::core
