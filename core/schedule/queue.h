// The waiters in their order, and the ways to find one.
#pragma once

#include <set>

#include "core/grants/request_log.h"
#include "core/schedule/waiter.h"

namespace gpuadmit::core {

class QueueListener {
 public:
  virtual ~QueueListener() = default;

  // Stores a waiter's place, again whenever its hold has changed, and erases it.
  virtual void queued(const Waiter& waiter) = 0;
  virtual void dequeued(const Waiter& waiter) = 0;
};

using Waiters = std::map<Rank, Waiter>;

class Queue {
 public:
  Queue(RequestLog& log, QueueListener& listener) : log_(log), listener_(listener) {}

  const Waiter& add(Waiter waiter);
  void restore(Waiter waiter);
  void remove(const Waiter& waiter);
  void add_call(Waiter& waiter, const Waiter::Call& call);
  // Returns whether the call had been in the queue.
  bool remove_call(Waiter& waiter, CallId call);
  void set_hold(Waiter& waiter, const Hold& hold);

  [[nodiscard]] Waiters& all() { return waiters_; }
  [[nodiscard]] const Waiters& all() const { return waiters_; }
  // Each is null where there is none.
  [[nodiscard]] Waiter* find(CallId call);
  [[nodiscard]] Waiter* find(ProcessId process);
  [[nodiscard]] std::uint32_t count_of(std::uint32_t uid) const;

 private:
  void store_if_new(Waiter& waiter);

  RequestLog& log_;
  QueueListener& listener_;
  Waiters waiters_;
  std::unordered_map<CallId, Waiter*> by_call_;
  std::map<std::pair<ProcessId, Arrival>, Waiter*> by_process_;  // those for a new grant
  std::unordered_map<std::uint32_t, std::uint32_t> counts_;      // by uid
};

}  // namespace gpuadmit::core
