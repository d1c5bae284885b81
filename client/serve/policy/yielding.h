// How a loaded model offers its memory, answers a recall, and gives another model its turn.
#pragma once

#include <algorithm>
#include <optional>
#include <string>

#include "client/serve/settings/orders.pb.h"
#include "core/base/time.h"

namespace gpuadmit::serve {

using core::Instant;
using core::kNever;

class Model;
class Pool;

// It lasts for one state of its model. It makes and withdraws the offers itself, and leaves each
// change of state to the model.
class Yielding {
 public:
  struct Step {
    enum class Kind { kNone, kStop, kSleep, kWake, kStayAsleep };
    Kind kind = Kind::kNone;
    std::string why;  // it stops or sleeps
  };

  Yielding(Pool& pool, const Model& model, Instant now)
      : pool_(&pool), model_(&model), since_(now), idle_since_(now) {}

  void on_recall(const Report::Recall& recall, Instant now);
  void on_recall_withdrawn() { recall_.reset(); }
  void on_request_admitted(Instant now) { active_since_ = std::min(active_since_, now); }
  void on_last_request_finished(Instant now) { idle_since_ = now; }

  // Closes a ready model to new requests, or opens it again. Call it before admitting any.
  void update_turn(Instant now);
  // The step is kNone while a request is in flight, so a recall cuts none.
  [[nodiscard]] Step update(Instant now);
  // That also declines a recall.
  void withdraw_offer();

  // The model whose turn it is, or empty while this one takes requests.
  [[nodiscard]] const std::string& closed_for() const { return closed_for_; }
  // Its demand, times the seconds that it would take to come back.
  [[nodiscard]] double worth(Instant now) const;

 private:
  struct Offer {
    double worth = 0;
    Instant stale_at;
    bool is_busy = false;
  };
  struct Recall {
    Bytes keep = 0;
    Instant deadline;
    std::string waiter;
    bool is_own_user = false;
  };

  [[nodiscard]] Duration time_to_come_back() const;
  [[nodiscard]] Instant end_of_turn(Instant other_waits_since) const;
  Step update_ready(Instant now);
  Step update_idle(Instant now);
  void update_busy(Instant now);
  Step update_asleep(Instant now);
  Step update_waiting_to_wake(Instant now);
  void offer(bool is_busy, Instant now);

  Pool* pool_;
  const Model* model_;
  Instant since_;
  Instant idle_since_;
  Instant active_since_ = kNever;  // the first request since it was last offered as idle
  std::optional<Offer> offer_;
  std::optional<Recall> recall_;
  std::string closed_for_;
  Instant unrecalled_since_ = kNever;
  Instant no_offer_until_;
  bool has_given_up_waking_ = false;
};

}  // namespace gpuadmit::serve
