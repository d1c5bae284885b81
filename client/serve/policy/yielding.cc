// How a loaded model offers its memory, answers a recall, and gives another model its turn.
#include <algorithm>

#include "client/serve/policy/model.h"
#include "client/serve/policy/pool.h"
#include "core/base/text.h"

namespace gpuadmit::serve {
namespace {

// Each offer is a write to the daemon's disk. So a worth may be off by this share, and a short
// request leaves the offer standing: a recall that meets it is declined.
constexpr double kWorthTolerance = 0.05;
constexpr Duration kShortRequest{100};
// So that a model that is really idle is recalled first.
constexpr double kWorthOfWork = 1e12;
// After a recall that was not for a model's turn.
constexpr Duration kOfferPause = std::chrono::seconds(5);
// A closed model that is not recalled for so long is of no use to the other, and opens again.
constexpr Duration kRecallWait = std::chrono::seconds(1);
// Until it has been measured.
constexpr Bytes kLikelyKept = 2 * kGiB;

}  // namespace

Duration Model::time_to_come_back() const {
  const bool would_wake = settings_.sleeps() && state_ == State::kReady;
  const Duration last = would_wake && counts_.wakes.last > Duration::zero() ? counts_.wakes.last
                                                                            : counts_.starts.last;
  return std::max(last, Duration(1));
}

Bytes Model::likely_kept() const {
  return kept_.value_or(std::min(kLikelyKept, settings_.start.bytes() / 2));
}

double Model::worth(Instant now) const {
  return demand_.at(now) * std::chrono::duration<double>(time_to_come_back()).count();
}

// A model that has just been loaded has a whole turn, however long the next has waited.
Instant Model::turn_of(Instant waiting_since) const {
  return core::postponed(std::max(waiting_since, since_), pool_.settings().turn);
}

// Only the daemon knows whether yielding would admit the other model. So a busy model offers its
// memory once a turn is over, and closes if it is then recalled for that one.
void Model::give_turn(Instant now) {
  if (recall_ && recall_->is_own_user && !settings_.pinned &&
      now >= turn_of(pool_.waiting_since(recall_->waiter))) {
    closed_for_ = recall_->waiter;
  }
  unrecalled_since_ = recall_ ? kNever : std::min(unrecalled_since_, now);
  if (!closed_for_.empty() && (pool_.waiting_since(closed_for_) == kNever ||
                               reached(core::postponed(unrecalled_since_, kRecallWait), now))) {
    closed_for_.clear();
  }
}

void Model::update_ready(Instant now) {
  give_turn(now);
  while (!queue_.empty() && closed_for_.empty() && retiring_.empty()) {
    PendingRequest& request = *queue_.front().request;
    queue_.pop_front();
    ++in_flight_;
    active_since_ = std::min(active_since_, now);
    request.admit();
  }
  if (settings_.pinned || !retiring_.empty()) {
    return offer_ || recall_ ? say_busy() : void();
  }
  // A client's next request often follows at once, and a twentieth of a swap is cheap to wait.
  const Duration idle_delay = std::clamp(time_to_come_back() / 20, Duration(5), Duration(1000));
  if (in_flight_ == 0 && (!closed_for_.empty() || reached(idle_since_ + idle_delay, now))) {
    update_idle(now);
  } else {
    update_busy(now);
  }
}

void Model::update_idle(Instant now) {
  active_since_ = kNever;
  if (recall_) {
    yield(recall_->keep > 0, cat(quote(recall_->waiter), " needs the memory"), now);
  } else if (settings_.idle_timeout && queue_.empty() &&
             reached(idle_since_ + *settings_.idle_timeout, now)) {
    yield(true, cat("it has been idle for ", format_duration(*settings_.idle_timeout)), now);
  } else {
    offer(false, now);
  }
}

void Model::update_busy(Instant now) {
  if (!closed_for_.empty()) {
    // It must not be late, so it declines and offers anew.
    if (recall_ && reached(recall_->deadline + kRecallWait, now)) {
      say_busy();
      pool_.update_at(now);
    }
    return offer(true, now);
  }
  const Instant turn = turn_of(pool_.first_waiting_since());
  if (recall_ && in_flight_ > 0) {
    no_offer_until_ = now >= turn ? now + std::min(kOfferPause, pool_.settings().turn) : now;
    say_busy();
  }
  if (reached(std::max(turn, no_offer_until_), now)) {
    offer(true, now);
  } else if (offer_ && reached(core::postponed(active_since_, kShortRequest), now)) {
    say_busy();
  }
}

void Model::update_asleep(Instant now) {
  if (recall_ && recall_->keep == 0 && (state_ == State::kFallingAsleep || queue_.empty())) {
    return stop("what it keeps asleep is needed too", now);
  }
  if (state_ == State::kFallingAsleep) {
    return;
  }
  if (queue_.empty()) {
    return offer(false, now);
  }
  Order order;
  order.set_wake(true);
  keeper_->order(order);
  enter(State::kWaitingToWake, now);
}

void Model::update_waiting_to_wake(Instant now) {
  if (queue_.empty() && !std::exchange(stays_asleep_, true)) {
    Order order;
    order.set_stay_asleep(true);
    return keeper_->order(order);
  }
  // A grant that waits to grow cannot be recalled, and may keep just what the first in line lacks.
  if (pool_.first_waiting_since() < since_ &&
      reached(std::max(since_, pool_.first_in_line_since()) + 2 * pool_.settings().turn, now)) {
    stop("what it keeps asleep may be in the way of a model that has waited longer", now);
  }
}

void Model::offer(bool is_busy, Instant now) {
  const double value = worth(now);
  if (offer_ && offer_->is_busy == is_busy &&
      (is_busy ||
       (value <= offer_->worth * (1 + kWorthTolerance) && !reached(offer_->stale, now)))) {
    return;
  }
  offer_ = {value, now + demand_.time_to_fall(kWorthTolerance, now), is_busy};
  pool_.update_at(offer_->stale);
  Order order;
  order.mutable_offer()->set_worth(value + (is_busy ? kWorthOfWork : 0));
  if (settings_.sleeps() && state_ == State::kReady) {
    order.mutable_offer()->set_keep_bytes(likely_kept());
  }
  keeper_->order(order);
}

void Model::say_busy() {
  offer_.reset();
  recall_.reset();
  Order order;
  order.set_busy(true);
  keeper_->order(order);
}

void Model::yield(bool may_sleep, std::string_view why, Instant now) {
  if (!may_sleep || !settings_.sleeps()) {
    return stop(why, now);
  }
  say(cat("falls asleep: ", why));
  Order order;
  order.set_sleep(likely_kept());
  keeper_->order(order);
  enter(State::kFallingAsleep, now);
}

}  // namespace gpuadmit::serve
