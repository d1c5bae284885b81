// Makes a plan for each waiter that recalls would serve, keeps the plans true, and has the grants'
// recalls follow them.
#pragma once

#include "core/schedule/offers.h"
#include "core/schedule/queue_rule.h"

namespace gpuadmit::core {

// A further waiter gets its plan when one of these has been served, unless its priority is higher.
inline constexpr std::size_t kMostPlans = 64;

// What the grants have been asked to yield for this waiter. A restart rebuilds its plan from that.
std::vector<Yield> recalled_for(const GrantTable& grants, Arrival waiter);

class Planner {
 public:
  Planner(const Snapshot& snapshot, Queue& queue, Plans& plans, QueueRule& rule)
      : snapshot_(snapshot), queue_(queue), plans_(plans), rule_(rule) {}

  // Call it after any change to the snapshot. It refreshes the plans and the rule too.
  void refresh();
  // Call it when a waiter has left. The plans of which no holder has been told yet are then made
  // again, as that waiter may have been in their way. Returns whether there are any.
  bool note_leaving();

  // If anything has changed: takes from each plan the yields that it no longer needs, and replaces
  // or drops a plan that no longer works. Without `may_recall`, no grant is added to one.
  void review(Instant now, bool may_recall);
  // Gives the waiter a new plan, if there is one, and returns whether it did.
  bool plan(Waiter& waiter, bool may_recall);
  // What would be recalled if the waiter waited.
  [[nodiscard]] std::vector<Yield> would_recall(const Waiter& waiter) const;
  // Makes the recalls that the plans need, and ends the others. Returns whether that can matter to
  // the queue.
  bool update_recalls(GrantTable& grants, Instant now);
  // When a plan stops counting on a late holder.
  [[nodiscard]] Instant next_deadline(Instant now) const;

 private:
  [[nodiscard]] std::optional<Plan> choose(const Demand& demand, bool may_recall) const;
  [[nodiscard]] bool can_plan(const Demand& demand) const;
  [[nodiscard]] const Forecast& best_case_for(const Demand& demand) const;
  [[nodiscard]] const std::vector<Offer>& offers() const;
  [[nodiscard]] std::vector<Device*> passing(Addition addition,
                                             const std::vector<Device*>& devices) const;
  [[nodiscard]] std::optional<std::vector<Yield>> still_needed(const Plans::Entry& entry,
                                                               const Forecast& before,
                                                               Instant now) const;
  [[nodiscard]] Instant counted_on_until(const Grant& late) const;
  void set_plan(Waiter& waiter, std::optional<Plan> plan);
  bool review_priority(std::int32_t priority, Instant now, bool may_recall);

  const Snapshot& snapshot_;
  Queue& queue_;
  Plans& plans_;
  QueueRule& rule_;
  bool needs_review_ = false;
  // By their numbers: the plans of which no holder has been told yet, and those of them that were
  // made before a waiter left.
  std::set<std::uint64_t> unannounced_;
  std::set<std::uint64_t> outdated_;
  mutable std::optional<std::vector<Offer>> offers_;
  // With every offer taken that a waiter of this priority may take. It turns most waiters away at
  // the cost of one question for each device. It costs as much as a search through the offers, so
  // it is worked out only once such a search has failed.
  mutable std::optional<std::pair<std::int32_t, Forecast>> best_case_;
  mutable bool has_searched_in_vain_ = false;
};

}  // namespace gpuadmit::core
