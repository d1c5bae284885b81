#include "daemon/coordinator/outbox.h"

#include <algorithm>

namespace gpuadmit::daemon {

void Outbox::send(const CallPtr& call, Status status, std::optional<core::GrantId> sole_copy) {
  if (!std::exchange(call->answered, true)) {
    call->on_cancel = nullptr;
    answers_.push_back({call, std::move(status), sole_copy});
  }
}

void Outbox::postpone(const CallPtr& call, Instant deadline, std::function<bool()> is_due,
                      std::function<Status()> answer) {
  postponed_.push_back({call, deadline, std::move(is_due), std::move(answer)});
  call->on_cancel = [this, place = std::prev(postponed_.end())] { postponed_.erase(place); };
}

bool Outbox::has_sole_copy() const {
  return std::ranges::any_of(answers_, [](const Answer& one) { return one.sole_copy.has_value(); });
}

std::vector<core::GrantId> Outbox::flush() {
  postponed_.remove_if([this](const Postponed& one) {
    const bool due = one.deadline <= now() || one.is_due();
    if (due) {
      send(one.call, one.answer());
    }
    return due;
  });
  std::vector<core::GrantId> abandoned;
  for (const Answer& answer : answers_) {
    if (answer.sole_copy && answer.call->cancelled()) {
      abandoned.push_back(*answer.sole_copy);
    }
    answer.call->finish(answer.status);
  }
  answers_.clear();
  return abandoned;
}

std::optional<Instant> Outbox::next_deadline() const {
  const auto first = std::ranges::min_element(postponed_, {}, &Postponed::deadline);
  return first == postponed_.end() ? std::nullopt : std::optional(first->deadline);
}

void Outbox::fail_postponed(const Error& error) {
  for (const Postponed& one : std::exchange(postponed_, {})) {
    send(one.call, error);
  }
}

}  // namespace gpuadmit::daemon
