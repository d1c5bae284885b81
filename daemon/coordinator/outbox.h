// Holds each answer until the end of its batch, and a postponed one until its condition holds.
#pragma once

#include <list>
#include <vector>

#include "daemon/coordinator/call.h"

namespace gpuadmit::daemon {

class Outbox {
 public:
  // An answer that promises nothing, such as a refusal or the status, need not wait for the disk.
  enum class When { kBeforeCommit, kAfterCommit };

  // Runs the handler, and sends what it returns unless it has arranged to answer later.
  void handle(const CallPtr& call, const std::function<Status(const CallPtr&)>& handler);
  // Only the first answer to a call counts.
  void send(const CallPtr& call, Status status, When when = When::kAfterCommit);
  // Sends `answer()` once `is_due()`, or at the deadline. If that has passed, `is_due` may be null.
  void postpone(const CallPtr& call, When when, Instant deadline, std::function<bool()> is_due,
                std::function<Status()> answer);

  // Finishes the calls that may go at this point, which after the commit is all of them. Returns
  // the next deadline among the postponed calls that may.
  std::optional<Instant> flush(When point);
  void fail_postponed(const Error& error);

 private:
  struct Answer {
    CallPtr call;
    When when;
    Status status;
  };
  struct Postponed {
    CallPtr call;
    When when;
    Instant deadline;
    std::function<bool()> is_due;
    std::function<Status()> answer;
  };

  std::vector<Answer> answers_;
  std::list<Postponed> postponed_;
};

}  // namespace gpuadmit::daemon
