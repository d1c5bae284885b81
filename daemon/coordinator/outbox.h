// Holds answers until what they report has been stored, and calls until what they wait for is so.
#pragma once

#include <list>
#include <vector>

#include "core/grants/grant.h"
#include "daemon/coordinator/call.h"

namespace gpuadmit::daemon {

class Outbox {
 public:
  // `sole_copy` names a grant of which nobody knows unless this answer arrives.
  void send(const CallPtr& call, Status status, std::optional<core::GrantId> sole_copy = {});
  // Sends `answer()` once `is_due()`, or at the deadline.
  void postpone(const CallPtr& call, Instant deadline, std::function<bool()> is_due,
                std::function<Status()> answer);

  [[nodiscard]] bool has_sole_copy() const;
  // Returns the grants whose only answer found its caller gone.
  std::vector<core::GrantId> flush();
  [[nodiscard]] std::optional<Instant> next_deadline() const;
  void fail_postponed(const Error& error);

 private:
  struct Answer {
    CallPtr call;
    Status status;
    std::optional<core::GrantId> sole_copy;
  };
  struct Postponed {
    CallPtr call;
    Instant deadline;
    std::function<bool()> is_due;
    std::function<Status()> answer;
  };

  std::vector<Answer> answers_;
  std::list<Postponed> postponed_;
};

}  // namespace gpuadmit::daemon
