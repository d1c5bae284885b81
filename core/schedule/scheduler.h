// Answers requests. Each is tried as a waiter, and is queued only if it must wait. Events only
// note that the queue needs another look, so that a batch of them costs one pass.
#pragma once

#include "core/schedule/explanation.h"
#include "core/schedule/planner.h"
#include "core/schedule/turns.h"

namespace gpuadmit::core {

class SchedulerListener : public QueueListener {
 public:
  virtual void wants_sample(const Device& device) = 0;
  // Nothing is granted while this is false, so nothing is recalled either.
  [[nodiscard]] virtual bool can_store() const = 0;
  // Each call gets exactly one of these two, unless it is cancelled first. `abandon_if_unheard`
  // says that the grant came from the queue and no other call was told of it.
  virtual void granted(CallId call, const Grant& grant, bool abandon_if_unheard) = 0;
  virtual void refused(CallId call, const Request& request, const DetailedRefusal& refusal) = 0;
};

// How long a waiter from before a restart keeps its place for its client to retry.
inline constexpr Duration kRejoinGrace = std::chrono::seconds(10);
// How long a request is kept for a sample that could only improve its answer.
inline constexpr Duration kBetterAnswerTimeout{250};
// How long a call that asked for no wait is kept for a sample without which it would be refused.
inline constexpr Duration kSampleTimeout = std::chrono::seconds(2);
// How soon a waiter is tried again whose grant could not be stored.
inline constexpr Duration kStoreRetry = std::chrono::seconds(1);

Waiter::Call make_call(CallId id, Duration wait, Instant now);

class Scheduler {
 public:
  Scheduler(const Devices& devices, GrantTable& grants, RequestLog& log, const Limits& limits,
            SchedulerListener& listener);

  // A waiter without an arrival goes last among those of its priority.
  void arrive(Waiter waiter, Instant now);
  // An error means that the call will get no answer.
  Status join(Arrival arrival, const Waiter::Call& call);
  void cancel(CallId call);
  void dismiss(Arrival arrival, const Refusal& refusal);
  void process_exited(ProcessId process);
  void restore(Waiter waiter);
  void put_back(Waiter waiter);
  void let_rejoin(Instant now);
  // Refuses every call from now on. Waiters keep their stored places.
  void close();

  // Call it after any change to the devices, the grants or the limits.
  void note_change();
  // Goes through the queue, if anything has changed or a deadline has come.
  void serve(Instant now);
  [[nodiscard]] Instant next_deadline() const { return next_pass_; }
  void postpone_deadlines(Duration by);

  [[nodiscard]] bool closed() const { return closed_; }
  [[nodiscard]] const Queue& queue() const { return queue_; }
  [[nodiscard]] const Snapshot& snapshot() const { return snapshot_; }
  [[nodiscard]] const QueueRule& rule() const { return rule_; }

 private:
  [[nodiscard]] std::optional<Decision> reason_not_to_queue(const Waiter& waiter) const;
  void give_arrival(Waiter& waiter);
  void update_order(Instant now);
  void try_all(Instant now);
  void plan(Waiter& waiter, Instant now);
  bool try_waiter(Waiter& waiter, Instant now);
  bool awaits_sample(Waiter& waiter, const Decision& decision, Instant now);
  Status grant(Waiter& waiter, const Decision& decision, Instant now);
  void refuse_calls_that_cannot_wait(Waiter& waiter, const Decision& decision, bool put_off,
                                     Instant now);
  void refuse_all(Waiter& waiter, const DetailedRefusal& refusal);
  void remove(const Waiter& waiter);
  // Has the next pass over the queue come no later than this.
  void schedule_pass(Instant when) { next_pass_ = std::min(next_pass_, when); }

  GrantTable& grants_;
  RequestLog& log_;
  SchedulerListener& listener_;
  Queue queue_;
  Snapshot snapshot_;
  Plans plans_{snapshot_, queue_};
  QueueRule rule_{snapshot_, queue_.all(), plans_};
  Planner planner_{snapshot_, queue_, plans_, rule_};
  Turns turns_{snapshot_.limits, grants_.shares(), queue_, rule_};
  Instant next_pass_ = kNever;
  Instant rejoin_deadline_ = kNever;
  std::optional<Error> store_failure_;
  std::uint64_t next_arrival_;
  bool closed_ = false;
};

}  // namespace gpuadmit::core
