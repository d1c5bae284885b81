// Turns each call into a new waiter, or joins it to the one that it repeats.
#pragma once

#include "core/schedule/scheduler.h"

namespace gpuadmit::core {

class Intake {
 public:
  Intake(Scheduler& scheduler, GrantTable& grants, const RequestLog& log,
         SchedulerListener& listener)
      : scheduler_(scheduler), grants_(grants), log_(log), listener_(listener) {}

  // An error means that the call will get no answer.
  Status acquire(const Waiter::Call& call, Request request, Instant now);
  Status resize(const Waiter::Call& call, GrantId id, Bytes bytes, Instant now);

 private:
  Status repeat(const RequestLog::Entry& entry, const Request& request, const Waiter::Call& call);
  void keep_within_enclosing_priority(Request& request) const;
  void take_place_of_requeued(Waiter& waiter);

  Scheduler& scheduler_;
  GrantTable& grants_;
  const RequestLog& log_;
  SchedulerListener& listener_;
};

}  // namespace gpuadmit::core
