#include "daemon/coordinator/outbox.h"

#include <algorithm>

namespace gpuadmit::daemon {

void Outbox::handle(const CallPtr& call, const std::function<Status(const CallPtr&)>& handler) {
  if (Status status = handler(call); !status) {
    send(call, std::move(status), When::kBeforeCommit);
  } else if (!call->on_cancel) {
    send(call, Done{});
  }
}

void Outbox::send(const CallPtr& call, Status status, When when) {
  if (!std::exchange(call->answered, true)) {
    call->on_cancel = nullptr;
    answers_.push_back({call, when, std::move(status)});
  }
}

void Outbox::postpone(const CallPtr& call, When when, Instant deadline,
                      std::function<bool()> is_due, std::function<Status()> answer) {
  postponed_.push_back({call, when, deadline, std::move(is_due), std::move(answer)});
  call->on_cancel = [this, place = std::prev(postponed_.end())] { postponed_.erase(place); };
}

std::optional<Instant> Outbox::flush(When point) {
  std::optional<Instant> next;
  postponed_.remove_if([&](const Postponed& one) {
    if (one.when > point) {
      return false;
    }
    if (one.deadline > now() && !one.is_due()) {
      next = std::min(next.value_or(one.deadline), one.deadline);
      return false;
    }
    send(one.call, one.answer(), point);
    return true;
  });
  std::erase_if(answers_, [&](const Answer& answer) {
    if (answer.when <= point) {
      answer.call->finish(answer.status);
    }
    return answer.when <= point;
  });
  return next;
}

void Outbox::fail_postponed(const Error& error) {
  for (const Postponed& one : std::exchange(postponed_, {})) {
    send(one.call, error);
  }
}

}  // namespace gpuadmit::daemon
