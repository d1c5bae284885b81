#include "client/serve/policy/yielding.h"

#include <algorithm>

#include "client/serve/policy/pool.h"
#include "core/base/text.h"

namespace gpuadmit::serve {
namespace {

using Kind = Yielding::Step::Kind;
using State = Model::State;

// Each offer is a write to the daemon's disk. So a worth may be off by this share, and a short
// request leaves the offer standing: a recall that meets it is declined.
constexpr double kWorthTolerance = 0.05;
constexpr Duration kShortRequest{100};
// Added to a busy model's worth, so that one that is really idle is recalled first.
constexpr double kWorthOfWork = 1e12;
// Before a busy model offers again, after a recall that was not for a model's turn.
constexpr Duration kOfferPause = std::chrono::seconds(5);
// A closed model that is not recalled for so long is of no use to the other, and opens again.
constexpr Duration kRecallWait = std::chrono::seconds(1);

}  // namespace

void Yielding::on_recall(const Report::Recall& recall, Instant now) {
  recall_ = {recall.keep_bytes(), now + clamp_span(recall.deadline_in_ms()), recall.waiter(),
             recall.is_own_user()};
}

Duration Yielding::time_to_come_back() const {
  const Model::Counts& counts = model_->counts();
  const bool would_wake = model_->settings().sleeps() && model_->state() == State::kReady &&
                          counts.wakes.last > Duration::zero();
  return std::max(would_wake ? counts.wakes.last : counts.starts.last, Duration(1));
}

double Yielding::worth(Instant now) const {
  return model_->demand().at(now) * std::chrono::duration<double>(time_to_come_back()).count();
}

// A model that has just been loaded has a whole turn, however long the next has waited.
Instant Yielding::end_of_turn(Instant other_waits_since) const {
  return core::postponed(std::max(other_waits_since, since_), pool_->settings().turn);
}

// Only the daemon knows whether yielding would admit the other model. So a busy model offers its
// memory once a turn is over, and closes if it is then recalled for that one.
void Yielding::update_turn(Instant now) {
  if (recall_ && recall_->is_own_user && !model_->settings().pinned &&
      now >= end_of_turn(pool_->waiting_since(recall_->waiter))) {
    closed_for_ = recall_->waiter;
  }
  unrecalled_since_ = recall_ ? kNever : std::min(unrecalled_since_, now);
  if (!closed_for_.empty() &&
      (pool_->waiting_since(closed_for_) == kNever ||
       pool_->is_due(core::postponed(unrecalled_since_, kRecallWait), now))) {
    closed_for_.clear();
  }
}

Yielding::Step Yielding::update(Instant now) {
  switch (model_->state()) {
    case State::kReady:
      return update_ready(now);
    case State::kFallingAsleep:
    case State::kAsleep:
      return update_asleep(now);
    case State::kWaitingToWake:
      return update_waiting_to_wake(now);
    default:
      withdraw_offer();
      return {};
  }
}

Yielding::Step Yielding::update_ready(Instant now) {
  if (model_->settings().pinned || !model_->why_retiring().empty()) {
    withdraw_offer();
    return {};
  }
  // A client's next request often follows at once, and a twentieth of a swap is cheap to wait.
  const Duration idle_delay = std::clamp(time_to_come_back() / 20, Duration(5), Duration(1000));
  if (model_->in_flight() == 0 &&
      (!closed_for_.empty() || pool_->is_due(idle_since_ + idle_delay, now))) {
    return update_idle(now);
  }
  update_busy(now);
  return {};
}

Yielding::Step Yielding::update_idle(Instant now) {
  const ModelSettings& settings = model_->settings();
  active_since_ = kNever;
  if (recall_) {
    return {settings.sleeps() && recall_->keep > 0 ? Kind::kSleep : Kind::kStop,
            cat(quote(recall_->waiter), " needs the memory")};
  }
  if (settings.idle_timeout && model_->queued() == 0 &&
      pool_->is_due(idle_since_ + *settings.idle_timeout, now)) {
    return {settings.sleeps() ? Kind::kSleep : Kind::kStop,
            cat("it has been idle for ", format_duration(*settings.idle_timeout))};
  }
  offer(false, now);
  return {};
}

void Yielding::update_busy(Instant now) {
  if (!closed_for_.empty()) {
    // Its requests have outlasted the grace. To decline and offer anew keeps it from being late.
    if (recall_ && pool_->is_due(recall_->deadline + kRecallWait, now)) {
      withdraw_offer();
      pool_->update_at(now);
    }
    return offer(true, now);
  }
  const Instant turn_ends = end_of_turn(pool_->first_waiting_since());
  if (recall_ && model_->in_flight() > 0) {
    no_offer_until_ = now >= turn_ends ? now + std::min(kOfferPause, pool_->settings().turn) : now;
    withdraw_offer();
  }
  if (pool_->is_due(std::max(turn_ends, no_offer_until_), now)) {
    offer(true, now);
  } else if (offer_ && pool_->is_due(core::postponed(active_since_, kShortRequest), now)) {
    withdraw_offer();
  }
}

Yielding::Step Yielding::update_asleep(Instant now) {
  const bool is_asleep = model_->state() == State::kAsleep;
  if (is_asleep && model_->queued() > 0) {
    return {Kind::kWake};
  }
  if (recall_ && recall_->keep == 0) {
    return {Kind::kStop, "what it keeps asleep is needed too"};
  }
  if (is_asleep) {
    offer(false, now);
  }
  return {};
}

Yielding::Step Yielding::update_waiting_to_wake(Instant now) {
  if (model_->queued() == 0 && !std::exchange(has_given_up_waking_, true)) {
    return {Kind::kStayAsleep};
  }
  // A grant that waits to grow cannot be recalled, and may keep just what the first in line lacks.
  const Instant behind_it_since = std::max(since_, pool_->first_in_line_since());
  if (pool_->first_waiting_since() < since_ &&
      pool_->is_due(behind_it_since + 2 * pool_->settings().turn, now)) {
    return {Kind::kStop,
            "what it keeps asleep may be in the way of a model that has waited longer"};
  }
  return {};
}

void Yielding::offer(bool is_busy, Instant now) {
  const double value = worth(now);
  if (offer_ && offer_->is_busy == is_busy &&
      (is_busy ||
       (value <= offer_->worth * (1 + kWorthTolerance) && !pool_->is_due(offer_->stale_at, now)))) {
    return;
  }
  offer_ = {value, now + model_->demand().time_to_fall(kWorthTolerance, now), is_busy};
  pool_->update_at(offer_->stale_at);
  Order order;
  order.mutable_offer()->set_worth(value + (is_busy ? kWorthOfWork : 0));
  if (model_->settings().sleeps() && model_->state() == State::kReady) {
    order.mutable_offer()->set_keep_bytes(model_->likely_kept());
  }
  model_->keeper()->order(order);
}

void Yielding::withdraw_offer() {
  if (!offer_ && !recall_) {
    return;
  }
  offer_.reset();
  recall_.reset();
  Order order;
  order.set_busy(true);
  model_->keeper()->order(order);
}

}  // namespace gpuadmit::serve
