#include "core/schedule/turns.h"

#include <unordered_set>

namespace gpuadmit::core {
namespace {

// Before every other turn, that of a user who has had nothing included.
constexpr double kFront = -1;

double charge_of(const Waiter& waiter) {
  const Request& request = waiter.request;
  return waiter.grows
             ? 0
             : FairShare::start_charge(saturating_mul(request.min_bytes, request.gpu_count));
}

}  // namespace

double Turns::turn_of(const Request& request, Instant now) const {
  if (!limits_.fair_share) {
    return 0;
  }
  const auto found = next_turns_.find(line_of(request));
  return found != next_turns_.end() ? found->second
                                    : shares_.granted_lately(request.owner.uid, now);
}

void Turns::note_arrival(const Waiter& waiter) {
  if (limits_.fair_share) {
    next_turns_[line_of(waiter.request)] = waiter.turn + charge_of(waiter);
  }
}

void Turns::reorder(Instant now) {
  // Every turn is 0 already, unless fair share has just been switched off.
  if (!limits_.fair_share && next_turns_.empty()) {
    return;
  }
  next_turns_.clear();
  for (const auto& [arrival, waiter] : queue_.by_arrival()) {
    if (!limits_.fair_share) {
      queue_.set_turn(*waiter, 0);
      continue;
    }
    const double turn = turn_of(waiter->request, now);
    next_turns_[line_of(waiter->request)] = turn + charge_of(*waiter);
    queue_.set_turn(*waiter, waiter->overtaken < kMostOvertaken ? turn : kFront);
  }
}

void Turns::note_grant(const Waiter& granted, const std::vector<Device*>& devices,
                       GrantId next_grant) {
  if (!limits_.fair_share) {
    return;
  }
  if (granted.turn != kFront) {
    count_overtaken(granted, devices);
  }
  // The grants that went before a waiter in their turn would all count as its passers once it is at
  // the front, and would leave no gap open to anyone. So it starts there with none.
  for (auto& [rank, waiter] : queue_.all()) {
    if (waiter.overtaken >= kMostOvertaken && rank.turn != kFront && !waiter.hold.stepped_aside) {
      queue_.set_hold(waiter, {waiter.hold.began, next_grant, waiter.hold.doublings});
    }
  }
}

// Only one waiter of each user counts, or a user's whole backlog would come to the front at once.
// One that is there already and holds nobody back must not keep the next from counting.
void Turns::count_overtaken(const Waiter& granted, const std::vector<Device*>& devices) {
  std::unordered_set<std::uint32_t> counted;
  // Returns the last that has come to the front.
  const auto overtake = [&](Arrival before, const auto& is_concerned) {
    Arrival last{};
    for (const auto& [arrival, waiter] : queue_.by_arrival()) {
      const Request& request = waiter->request;
      if (arrival >= before) {
        break;
      }
      if (request.priority != granted.request.priority || counted.contains(request.owner.uid) ||
          !is_concerned(request)) {
        continue;
      }
      const bool is_at_front = waiter->overtaken >= kMostOvertaken;
      if (!is_at_front || rule_.holds(*waiter)) {
        counted.insert(request.owner.uid);
      }
      if (!is_at_front && ++waiter->overtaken == kMostOvertaken) {
        queue_.store_again(*waiter);
        last = arrival;
      }
    }
    return last;
  };
  const Arrival new_at_front = overtake(granted.arrival, [&](const Request& request) {
    const auto could_use = [&](const Device* one) { return one->could_ever_serve(request); };
    return request.owner.uid != granted.request.owner.uid &&
           std::ranges::any_of(devices, could_use);
  });
  // That one has overtaken all older ones. Its grant will count for none of them, so this must, or
  // a waiter could starve behind ever new ones that grants of no concern to it bring to the front.
  overtake(new_at_front, [](const Request& /*request*/) { return true; });
}

}  // namespace gpuadmit::core
