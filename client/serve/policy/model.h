// One model: its waiting requests, and when its engine starts, sleeps, wakes and stops.
#pragma once

#include <deque>
#include <memory>

#include "client/serve/base/problem.h"
#include "client/serve/policy/demand.h"
#include "client/serve/settings/settings.h"

namespace gpuadmit::serve {

using core::Instant;
using core::kNever;

class Pool;

// A request. Neither call may call back into the model.
class PendingRequest {
 public:
  virtual ~PendingRequest() = default;
  // It is now in flight, until Model::finish().
  virtual void admit() = 0;
  virtual void turn_away(const Problem& problem) = 0;
};

// One run of a model's engine, under one grant. It answers later, through Model::on_report(), and last
// through Model::on_keeper_exit().
class Keeper {
 public:
  virtual ~Keeper() = default;
  virtual void order(const Order& order) = 0;
  virtual void stop() = 0;
  [[nodiscard]] virtual std::uint16_t port() const = 0;
  // The engine's last lines.
  virtual std::string output() = 0;
};

class Model {
 public:
  enum class State {
    kStopped,
    kWaiting,  // for its grant
    kStarting,
    kReady,
    kFallingAsleep,
    kAsleep,
    kWaitingToWake,  // for its grant to grow
    kWaking,
    kStopping,
  };
  struct Loads {
    std::uint64_t begun = 0;
    std::uint64_t done = 0;
    std::chrono::duration<double> time{};  // of those that are done
    Duration last{};
  };
  struct Counts {
    std::uint64_t requests = 0;
    std::uint64_t found_unloaded = 0;
    std::uint64_t turned_away = 0;
    std::uint64_t failures = 0;
    Loads starts;
    Loads wakes;
  };

  explicit Model(Pool& pool) : pool_(pool) {}

  // An engine that runs with other settings stops once it has no request in flight.
  void configure(const ModelSettings& settings, Instant now);
  void remove(Instant now);

  void enqueue(PendingRequest& request, Instant now);
  // For an admitted request that found nobody listening. It waits for a fresh start.
  void requeue(PendingRequest& request, Instant now);
  void withdraw(PendingRequest& request, Instant now);
  void finish(Instant now);

  void on_report(const Report& report, Instant now);
  void on_keeper_exit(Instant now);
  // At once, whatever is in flight.
  void stop(std::string_view why, Instant now);
  // Does what is due, and tells the pool when to call it again.
  void update(Instant now);

  [[nodiscard]] const ModelSettings& settings() const { return settings_; }
  [[nodiscard]] bool is_listed() const { return is_listed_; }
  [[nodiscard]] State state() const { return state_; }
  // As docs/serve.md lists them.
  [[nodiscard]] std::string_view state_name() const;
  [[nodiscard]] const Counts& counts() const { return counts_; }
  [[nodiscard]] std::size_t in_flight() const { return in_flight_; }
  [[nodiscard]] std::size_t queued() const { return queue_.size(); }
  // kNever unless it waits for memory.
  [[nodiscard]] Instant waiting_since() const;
  [[nodiscard]] double worth(Instant now) const;
  [[nodiscard]] Keeper* keeper() const { return keeper_.get(); }
  // For a request whose engine has let it down.
  [[nodiscard]] Problem failure(std::string_view what) const;

 private:
  struct Queued {
    PendingRequest* request;
    Instant since;
  };
  struct Offer {
    double worth = 0;
    Instant stale;
    bool is_busy = false;
  };
  struct Recall {
    Bytes keep = 0;
    Instant deadline;
    std::string waiter;
    bool is_own_user = false;
  };

  // model.cc
  [[nodiscard]] bool is_wanted() const;
  // Whether `when` has come. If not, update() will be called then.
  bool reached(Instant when, Instant now);
  void forget_old_failures(Instant now);
  void enter(State state, Instant now);
  void say(std::string_view what) const;
  void turn_away_all(const Problem& problem);
  [[nodiscard]] std::string why_overdue() const;
  void turn_away_overdue(Instant now);
  void update_stopped(Instant now);
  void become_ready(Instant now);
  void fail(const Report::Failure& report, Instant now);

  // yielding.cc
  [[nodiscard]] Duration time_to_come_back() const;
  [[nodiscard]] Bytes likely_kept() const;
  [[nodiscard]] Instant turn_of(Instant waiting_since) const;
  void give_turn(Instant now);
  void update_ready(Instant now);
  void update_idle(Instant now);
  void update_busy(Instant now);
  void update_asleep(Instant now);
  void update_waiting_to_wake(Instant now);
  void offer(bool is_busy, Instant now);
  void say_busy();
  void yield(bool may_sleep, std::string_view why, Instant now);

  Pool& pool_;
  ModelSettings settings_;
  bool is_listed_ = true;
  Demand demand_;
  Counts counts_;
  std::deque<Queued> queue_;
  std::size_t in_flight_ = 0;

  State state_ = State::kStopped;
  Instant since_;
  std::unique_ptr<Keeper> keeper_;
  std::string retiring_;  // why it must stop as soon as nothing is in flight
  bool seeks_other_gpu_ = false;    // its GPU has failed
  bool stays_asleep_ = false;

  Instant idle_since_;
  Instant active_since_ = kNever;  // the first request since it was last offered as idle
  std::optional<Offer> offer_;
  std::optional<Recall> recall_;
  std::string closed_for_;  // the model whose turn it is
  Instant unrecalled_since_ = kNever;
  Instant no_offer_until_;
  std::optional<Bytes> kept_;  // when it last slept

  std::optional<Problem> failure_;  // until it is ready again
  unsigned failures_in_a_row_ = 0;
  Instant retry_at_;
};

}  // namespace gpuadmit::serve
