// One model: its waiting requests, and when its engine starts, sleeps, wakes and stops.
#pragma once

#include <deque>
#include <memory>

#include "client/serve/base/problem.h"
#include "client/serve/policy/back_off.h"
#include "client/serve/policy/demand.h"
#include "client/serve/policy/yielding.h"
#include "client/serve/settings/settings.h"

namespace gpuadmit::serve {

// A request that waits for a model. Neither call may call back into the model.
class PendingRequest {
 public:
  virtual ~PendingRequest() = default;
  // It is now in flight, until Model::finish().
  virtual void admit() = 0;
  virtual void turn_away(const Problem& problem) = 0;
};

// One run of a model's engine, under one grant. It answers later, through Model::on_report(), and
// last through Model::on_keeper_exit().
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

  explicit Model(Pool& pool) : pool_(pool), yielding_(pool, *this, {}) {}
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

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
  [[nodiscard]] const Demand& demand() const { return demand_; }
  [[nodiscard]] double worth(Instant now) const { return yielding_.worth(now); }
  // Asleep.
  [[nodiscard]] Bytes likely_kept() const;
  // Why its engine takes no more requests, and stops once it has none in flight. Otherwise empty.
  [[nodiscard]] std::string_view why_retiring() const;
  [[nodiscard]] Keeper* keeper() const { return keeper_.get(); }
  // For a request whose engine has let it down.
  [[nodiscard]] Problem failure(std::string_view what) const;

 private:
  struct Queued {
    PendingRequest* request;
    Instant since;
  };

  [[nodiscard]] bool is_wanted() const;
  void forget_old_failures(Instant now);
  void enter(State state, Instant now);
  void say(std::string_view what) const;
  void turn_away_all(const Problem& problem);
  [[nodiscard]] std::string why_overdue() const;
  void turn_away_overdue(Instant now);
  void update_stopped(Instant now);
  void admit_queued(Instant now);
  void take(const Yielding::Step& step, Instant now);
  void become_ready(Instant now);
  void fail(const Report::Failure& report, Instant now);

  Pool& pool_;
  ModelSettings settings_;
  bool is_listed_ = true;
  Demand demand_;
  Counts counts_;
  std::deque<Queued> queue_;
  std::size_t in_flight_ = 0;

  State state_ = State::kStopped;
  Instant since_;
  Yielding yielding_;
  std::unique_ptr<Keeper> keeper_;
  std::string started_with_;  // the keeper's settings, serialized
  bool is_outdated_ = false;  // they are no longer the file's
  std::string why_unfit_;     // what has happened to the keeper's grant or engine

  std::optional<Bytes> kept_;       // when it last slept
  bool seeks_other_gpu_ = false;    // its own has failed, so it starts unasked if one has room
  std::optional<Problem> failure_;  // until it is ready again
  BackOff back_off_;
};

}  // namespace gpuadmit::serve
