// The waiters in their order, and the ways to find one.
#pragma once

#include <map>
#include <set>

#include "core/grants/request_log.h"
#include "core/schedule/waiter.h"

namespace gpuadmit::core {

class QueueListener {
 public:
  virtual ~QueueListener() = default;

  // Stores a waiter's place, again whenever its hold or its plan's devices change, and erases it.
  virtual void queued(const Waiter& waiter) = 0;
  virtual void dequeued(const Waiter& waiter) = 0;
  // Of each that leaves the queue, stored or not.
  virtual void waited(const Waiter& /*waiter*/) {}
};

using Waiters = std::map<Rank, Waiter>;

class Queue {
 public:
  Queue(RequestLog& log, QueueListener& listener) : log_(log), listener_(listener) {}

  Waiter& add(Waiter waiter);
  void restore(Waiter waiter);
  void remove(const Waiter& waiter);
  void add_call(Waiter& waiter, const Waiter::Call& call);
  // Returns whether the call had been in the queue.
  bool remove_call(Waiter& waiter, CallId call);
  void set_hold(Waiter& waiter, const Hold& hold);
  // Moves it in the order. References to it stay good, and iterators do not.
  void set_turn(Waiter& waiter, double turn);
  void store_again(const Waiter& waiter);
  // The plan goes last among those of its priority, whatever its number.
  void set_plan(Waiter& waiter, std::optional<Plan> plan);

  [[nodiscard]] Waiters& all() { return waiters_; }
  [[nodiscard]] const Waiters& all() const { return waiters_; }
  // The same as an array, through which a pass need not follow one pointer after another. It is
  // good until a waiter comes, goes or moves.
  [[nodiscard]] const std::vector<Waiter*>& in_order();
  // Each is null where there is none.
  [[nodiscard]] Waiter* find(CallId call);
  [[nodiscard]] Waiter* find(ProcessId process);
  [[nodiscard]] Waiter* find(Arrival arrival) const;
  // Oldest first.
  [[nodiscard]] const std::map<Arrival, Waiter*>& by_arrival() const { return by_arrival_; }
  // Those that wait, not those that are here only for a sample.
  [[nodiscard]] const std::map<GrantId, Waiter*>& growths() const { return by_grant_; }
  // The waiters that have plans, by priority and then by the plan's age.
  [[nodiscard]] const std::map<Rank, Waiter*>& planned() const { return planned_; }
  [[nodiscard]] std::uint32_t count_of(std::uint32_t uid) const;

 private:
  void store_if_new(Waiter& waiter);

  RequestLog& log_;
  QueueListener& listener_;
  Waiters waiters_;
  std::vector<Waiter*> in_order_;  // empty once it is out of date
  std::map<Arrival, Waiter*> by_arrival_;
  std::unordered_map<CallId, Waiter*> by_call_;
  std::map<std::pair<ProcessId, Arrival>, Waiter*> by_process_;  // those for a new grant
  std::unordered_map<std::uint32_t, std::uint32_t> counts_;      // by uid
  std::map<GrantId, Waiter*> by_grant_;
  std::map<Rank, Waiter*> planned_;
  std::uint64_t last_plan_ = 0;
};

}  // namespace gpuadmit::core
