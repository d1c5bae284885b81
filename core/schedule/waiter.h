// A request for a new grant or for growth, from its arrival to its answer.
#pragma once

#include <algorithm>

#include "core/grants/grant.h"

namespace gpuadmit::core {

// Names one call that is owed an answer.
enum class CallId : std::uint64_t {};

// Where a waiter stands in the cycle of holding others back and stepping aside.
struct Hold {
  Instant began;
  // The first grant made since it began to hold, or since it stepped aside.
  GrantId first_later_grant{};
  std::uint32_t doublings = 0;
  bool stepped_aside = false;

  // `first` is the length of a waiter's first hold.
  [[nodiscard]] Instant end(Duration first) const {
    const Duration length = clamp_span(saturating_mul(
        static_cast<std::uint64_t>(first.count()), std::uint64_t{1} << std::min(doublings, 63U)));
    return length == kForever ? kNever : began + length;
  }
};

// What a grant is to keep once its holder has yielded. 0: it is to end.
struct Yield {
  GrantId grant{};
  Bytes keep_bytes = 0;
  friend bool operator==(const Yield&, const Yield&) = default;
};

// Where a waiter will fit, at its least size, once these grants and those of the plans before it
// have yielded. It lasts until the waiter is served, so it may have no yield left.
struct Plan {
  std::uint64_t number = 0;  // orders the plans of one priority
  std::vector<DeviceId> devices;
  std::vector<Yield> yields;  // by grant
};

struct Waiter {
  struct Call {
    CallId id{};
    Instant deadline;
    bool waits = false;  // otherwise it is here only until a sample arrives
  };

  Request request;  // for growth, that of the grant at its new size
  Arrival arrival{};
  Instant since;
  Hold hold;
  std::optional<GrantId> grows;
  // More than one where a request id was repeated. None after a restart, until its client retries.
  std::vector<Call> calls;
  // Until when it prefers a sample to a lesser answer. kNever while no sample would improve that.
  Instant better_answer_by = kNever;
  bool awaits_sample = false;
  bool stored = false;
  std::optional<Plan> plan;
  double turn = 0;
  std::uint32_t overtaken = 0;  // by later requests of other users, under fair share

  [[nodiscard]] Rank rank() const { return {request.priority, arrival, turn}; }
  [[nodiscard]] bool waits() const { return std::ranges::any_of(calls, &Call::waits); }
  // Unlike waits(), this is also true of a waiter whose client is not back after a restart.
  [[nodiscard]] bool asked_to_wait() const { return calls.empty() || waits(); }
  [[nodiscard]] bool could_preempt(const Request& other) const {
    return request.preempts(other) && asked_to_wait();
  }
  // A grant that it could preempt cannot delay it, and so does not count. Turns drift as time goes
  // by, but one user's requests always go by their arrival.
  [[nodiscard]] bool passed_by(const Grant& grant) const {
    Rank theirs = grant.rank();
    theirs.turn = grant.request.owner.uid == request.owner.uid ? turn : theirs.turn;
    return grant.seniority() >= hold.first_later_grant && rank() < theirs &&
           !could_preempt(grant.request);
  }
};

// The numbers are those of the API.
enum class WaiterState { kHolding = 1, kSteppedAside, kWaitingForItself, kNotHolding, kRecalling };

}  // namespace gpuadmit::core
