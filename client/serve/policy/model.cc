// A model's requests, its starts and its failures. yielding.cc has how it gives memory back.
#include "client/serve/policy/model.h"

#include <algorithm>

#include "client/serve/policy/pool.h"
#include "core/base/text.h"

namespace gpuadmit::serve {
namespace {

using std::chrono::seconds;

// A request waits out a back-off that has no more than this left.
constexpr Duration kShortBackOff = seconds(5);
// An engine that has been ready for as long has its failures forgotten.
constexpr Duration kLongestBackOff = seconds(60);
constexpr Duration kRetryAfter = seconds(5);

// None after the first failure, and then 1, 2, 4... seconds.
Duration back_off(unsigned failures) {
  return failures < 2
             ? Duration::zero()
             : std::min<Duration>(seconds(1 << std::min(failures - 2, 8U)), kLongestBackOff);
}

}  // namespace

void Model::configure(const ModelSettings& settings, Instant now) {
  if (settings.start.SerializeAsString() != settings_.start.SerializeAsString()) {
    retiring_ = keeper_ != nullptr ? "its settings have changed" : "";
    kept_.reset();
    counts_.wakes.last = {};
    failure_.reset();
    failures_in_a_row_ = 0;
    retry_at_ = now;
  }
  settings_ = settings;
  is_listed_ = true;
  update(now);
}

void Model::remove(Instant now) {
  is_listed_ = false;
  retiring_ = "it is no longer in the file";
  turn_away_all({404, "model_not_found", cat("the model ", settings_.name, " has been removed")});
  update(now);
}

void Model::enqueue(PendingRequest& request, Instant now) {
  ++counts_.requests;
  counts_.found_unloaded += state_ == State::kReady ? 0 : 1;
  demand_.count(now);
  if (queue_.size() >= pool_.settings().max_waiting) {
    ++counts_.turned_away;
    return request.turn_away(
        {503, "too_many_waiting",
         cat(queue_.size(), " requests wait for ", settings_.name, " already (max_waiting)"),
         kRetryAfter});
  }
  queue_.push_back({&request, now});
  update(now);
}

void Model::requeue(PendingRequest& request, Instant now) {
  if (state_ == State::kReady) {
    retiring_ = "its engine accepts no connections";
  }
  queue_.push_back({&request, now});
  if (!is_listed_) {
    remove(now);
  }
  finish(now);
}

void Model::withdraw(PendingRequest& request, Instant now) {
  std::erase_if(queue_, [&](const Queued& one) { return one.request == &request; });
  update(now);
}

void Model::finish(Instant now) {
  if (--in_flight_ == 0) {
    idle_since_ = now;
  }
  update(now);
}

void Model::on_report(const Report& report, Instant now) {
  if (state_ == State::kStopping) {
    return;
  }
  switch (report.kind_case()) {
    case Report::kGranted: {
      const bool starts = state_ == State::kWaiting;
      ++(starts ? counts_.starts : counts_.wakes).begun;
      say(cat(starts ? "starts with " : "wakes with ", report.granted()));
      enter(starts ? State::kStarting : State::kWaking, now);
      break;
    }
    case Report::kReady:
      become_ready(now);
      break;
    case Report::kAsleep:
      kept_ = report.asleep();
      say(cat("is asleep, and keeps ", format_size(*kept_)));
      enter(State::kAsleep, now);
      break;
    case Report::kRecall:
      if (report.recall().is_final()) {
        retiring_ = "its grant is recalled for " + printable(report.recall().waiter());
        recall_.reset();
        break;
      }
      recall_ = {report.recall().keep_bytes(), now + clamp_span(report.recall().deadline_in_ms()),
                 report.recall().waiter(), report.recall().is_own_user()};
      break;
    case Report::kRecallWithdrawn:
      recall_.reset();
      break;
    case Report::kGrantEnded:
      retiring_ = "its grant has ended: " + report.grant_ended();
      break;
    case Report::kFailure:
      fail(report.failure(), now);
      break;
    case Report::KIND_NOT_SET:
      break;
  }
  update(now);
}

void Model::on_keeper_exit(Instant now) {
  if (state_ != State::kStopping) {
    Report::Failure killed;
    killed.set_message("the process that held its grant was killed");
    fail(killed, now);
  }
  keeper_.reset();
  retiring_.clear();
  enter(State::kStopped, now);
  update(now);
}

void Model::become_ready(Instant now) {
  Loads& loads = state_ == State::kStarting ? counts_.starts : counts_.wakes;
  ++loads.done;
  loads.time += now - since_;
  loads.last = std::chrono::ceil<Duration>(now - since_);
  say(cat("is ready after ", format_duration(loads.last)));
  failure_.reset();
  idle_since_ = now;
  enter(State::kReady, now);
}

Problem Model::failure(std::string_view what) const {
  const std::string output = keeper_ != nullptr ? keeper_->output() : "";
  return {502, "engine_failed",
          cat(settings_.name, ": ", what, output.empty() ? "" : ". Its last lines:\n", output)};
}

void Model::fail(const Report::Failure& report, Instant now) {
  forget_old_failures(now);
  const bool was_starting = state_ == State::kWaiting || state_ == State::kStarting;
  if (report.kind() == Report::Failure::GPU) {
    seeks_other_gpu_ = state_ == State::kReady || state_ == State::kStarting || state_ == State::kWaking;
  } else if (const bool is_refused = report.kind() == Report::Failure::NO_MEMORY;
             is_refused || report.kind() == Report::Failure::NO_DAEMON) {
    failure_ = {503, is_refused ? "no_memory" : "no_daemon",
                cat(settings_.name, ": ", report.message()), kRetryAfter};
    retry_at_ = now + (settings_.pinned ? kRetryAfter : Duration::zero());
    turn_away_all(*failure_);
  } else if (report.kind() == Report::Failure::ENGINE) {
    ++counts_.failures;
    ++failures_in_a_row_;
    retry_at_ = now + back_off(failures_in_a_row_);
    failure_ = failure(report.message());
    failure_->retry_after = back_off(failures_in_a_row_);
    if (was_starting) {
      turn_away_all(*failure_);
    }
  }
  stop(report.message(), now);
}

void Model::stop(std::string_view why, Instant now) {
  say(cat("stops: ", why));
  if (keeper_ != nullptr) {
    keeper_->stop();
  }
  enter(keeper_ != nullptr ? State::kStopping : State::kStopped, now);
}

void Model::update(Instant now) {
  if (pool_.is_closing() && queue_.empty()) {
    retiring_ = "gpuadmit serve is stopping";
  }
  const bool runs = state_ != State::kStopped && state_ != State::kStopping;
  if (runs && !retiring_.empty() && in_flight_ == 0) {
    stop(retiring_, now);
  }
  if (state_ == State::kStopped) {
    update_stopped(now);
  } else if (state_ == State::kWaiting && !is_wanted() && !seeks_other_gpu_) {
    stop("no request waits for it any more", now);
  } else if (state_ == State::kReady) {
    update_ready(now);
  } else if (state_ == State::kFallingAsleep || state_ == State::kAsleep) {
    update_asleep(now);
  } else if (state_ == State::kWaitingToWake) {
    update_waiting_to_wake(now);
  } else if (runs && recall_) {
    say_busy();
  }
  turn_away_overdue(now);
}

void Model::update_stopped(Instant now) {
  if (failure_ && retry_at_ - now > kShortBackOff) {
    failure_->retry_after = std::chrono::ceil<Duration>(retry_at_ - now);
    turn_away_all(*failure_);
  }
  seeks_other_gpu_ = seeks_other_gpu_ && is_listed_ && !pool_.is_closing();
  if ((!is_wanted() && !seeks_other_gpu_) || !reached(retry_at_, now)) {
    return;
  }
  Start start = settings_.start;
  seeks_other_gpu_ = !is_wanted();
  start.set_only_if_free(seeks_other_gpu_);
  retiring_.clear();
  enter(State::kWaiting, now);
  auto started = pool_.start_keeper(*this, start);
  if (started) {
    keeper_ = *std::move(started);
    return;
  }
  Report::Failure report;
  report.set_message(started.error().message);
  fail(report, now);
}

bool Model::is_wanted() const {
  return !queue_.empty() || (settings_.pinned && is_listed_ && !pool_.is_closing());
}

bool Model::reached(Instant when, Instant now) {
  if (now < when) {
    pool_.update_at(when);
  }
  return now >= when;
}

void Model::forget_old_failures(Instant now) {
  const bool has_run = state_ == State::kReady || state_ == State::kAsleep;
  if (has_run && !failure_ && now - since_ >= kLongestBackOff) {
    failures_in_a_row_ = 0;
  }
}

void Model::enter(State state, Instant now) {
  forget_old_failures(now);
  if (state_ == State::kWaiting) {
    seeks_other_gpu_ = false;
  }
  state_ = state;
  since_ = now;
  stays_asleep_ = false;
  active_since_ = kNever;
  offer_.reset();
  recall_.reset();
  closed_for_.clear();
  pool_.state_changed(now);
}

void Model::say(std::string_view what) const { pool_.say(cat(settings_.name, " ", what)); }

void Model::turn_away_all(const Problem& problem) {
  counts_.turned_away += queue_.size();
  for (const Queued& one : std::exchange(queue_, {})) {
    one.request->turn_away(problem);
  }
}

std::string Model::why_overdue() const {
  const std::string within = cat(" within ", format_duration(pool_.settings().wait), " (wait)");
  if (state_ == State::kReady) {
    return cat(settings_.name, " must stop, because ",
               retiring_.empty() ? cat("it is the turn of ", closed_for_) : retiring_,
               ", and its requests in flight have not ended", within);
  }
  // Until the engine starts, the output is the keeper's account of its wait.
  const std::string said = state_ == State::kWaiting ? keeper_->output() : "";
  return cat(settings_.name, " could not start or wake", within,
             ". `gpuadmit status` shows who is in the way",
             said.empty() ? "" : ". Its last lines:\n", said);
}

// Once there is memory, start_timeout bounds the wait.
void Model::turn_away_overdue(Instant now) {
  const Duration wait = pool_.settings().wait;
  while (!queue_.empty() && state_ != State::kStarting && state_ != State::kWaking &&
         reached(queue_.front().since + wait, now)) {
    PendingRequest& request = *queue_.front().request;
    queue_.pop_front();
    ++counts_.turned_away;
    pool_.update_at(now);
    request.turn_away({503, "wait_elapsed", why_overdue(), kRetryAfter});
  }
}

Instant Model::waiting_since() const {
  return state_ == State::kWaiting || state_ == State::kWaitingToWake ? since_ : kNever;
}

std::string_view Model::state_name() const {
  switch (state_) {
    case State::kWaiting:
    case State::kWaitingToWake:
      return "waiting";
    case State::kStarting:
    case State::kWaking:
      return "loading";
    case State::kReady:
      return "ready";
    case State::kFallingAsleep:
    case State::kStopping:
      return "unloading";
    case State::kAsleep:
      return "asleep";
    case State::kStopped:
      break;
  }
  return failure_ ? "failed" : "stopped";
}

}  // namespace gpuadmit::serve
