#include "client/serve/policy/model.h"

#include <algorithm>

#include "client/serve/policy/pool.h"
#include "core/base/text.h"

namespace gpuadmit::serve {
namespace {

using std::chrono::seconds;

// A request waits out a back-off that has no more than this left.
constexpr Duration kShortBackOff = seconds(5);
constexpr Duration kRetryAfter = seconds(5);
// Until it has been measured.
constexpr Bytes kLikelyKept = 2 * kGiB;

}  // namespace

void Model::configure(const ModelSettings& settings, Instant now) {
  const std::string start = settings.start.SerializeAsString();
  is_outdated_ = start != started_with_;
  if (start != settings_.start.SerializeAsString()) {
    kept_.reset();
    counts_.wakes.last = {};
    failure_.reset();
    back_off_ = {};
  }
  settings_ = settings;
  is_listed_ = true;
  update(now);
}

void Model::remove(Instant now) {
  is_listed_ = false;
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
    why_unfit_ = "its engine accepts no connections";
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
    yielding_.on_last_request_finished(now);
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
        why_unfit_ = "its grant is recalled for " + printable(report.recall().waiter());
        yielding_.on_recall_withdrawn();  // this one takes the place of a waiter's
      } else {
        yielding_.on_recall(report.recall(), now);
      }
      break;
    case Report::kRecallWithdrawn:
      yielding_.on_recall_withdrawn();
      break;
    case Report::kGrantEnded:
      why_unfit_ = "its grant has ended: " + report.grant_ended();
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
    seeks_other_gpu_ =
        state_ == State::kReady || state_ == State::kStarting || state_ == State::kWaking;
  } else if (const bool never_fits = report.kind() == Report::Failure::NEVER_FITS,
             has_no_daemon = report.kind() == Report::Failure::NO_DAEMON;
             never_fits || has_no_daemon || report.kind() == Report::Failure::NO_MEMORY) {
    failure_ = {503, has_no_daemon ? "no_daemon" : "no_memory",
                cat(settings_.name, ": ", report.message()),
                never_fits ? Duration::zero() : kRetryAfter};
    back_off_.pause_until(now + (settings_.pinned ? kRetryAfter : Duration::zero()));
    turn_away_all(*failure_);
  } else if (report.kind() == Report::Failure::ENGINE) {
    ++counts_.failures;
    failure_ = failure(report.message());
    failure_->retry_after = back_off_.count_failure(now);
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
  const bool runs = state_ != State::kStopped && state_ != State::kStopping;
  if (runs && in_flight_ == 0 && !why_retiring().empty()) {
    stop(why_retiring(), now);
  } else if (state_ == State::kStopped) {
    update_stopped(now);
  } else if (state_ == State::kWaiting && !is_wanted() && !seeks_other_gpu_) {
    stop("no request waits for it any more", now);
  } else {
    admit_queued(now);
    take(yielding_.update(now), now);
  }
  turn_away_overdue(now);
}

void Model::admit_queued(Instant now) {
  if (state_ != State::kReady) {
    return;
  }
  yielding_.update_turn(now);
  while (!queue_.empty() && yielding_.closed_for().empty() && why_retiring().empty()) {
    PendingRequest& request = *queue_.front().request;
    queue_.pop_front();
    ++in_flight_;
    yielding_.on_request_admitted(now);
    request.admit();
  }
}

void Model::take(const Yielding::Step& step, Instant now) {
  Order order;
  switch (step.kind) {
    case Yielding::Step::Kind::kNone:
      return;
    case Yielding::Step::Kind::kStop:
      return stop(step.why, now);
    case Yielding::Step::Kind::kSleep:
      say(cat("falls asleep: ", step.why));
      order.set_sleep(likely_kept());
      enter(State::kFallingAsleep, now);
      break;
    case Yielding::Step::Kind::kWake:
      order.set_wake(true);
      enter(State::kWaitingToWake, now);
      break;
    case Yielding::Step::Kind::kStayAsleep:
      order.set_stay_asleep(true);
      break;
  }
  keeper_->order(order);
}

void Model::update_stopped(Instant now) {
  if (failure_ && back_off_.until() - now > kShortBackOff) {
    failure_->retry_after = std::chrono::ceil<Duration>(back_off_.until() - now);
    turn_away_all(*failure_);
  }
  seeks_other_gpu_ = seeks_other_gpu_ && is_listed_ && !pool_.is_closing();
  if ((!is_wanted() && !seeks_other_gpu_) || !pool_.is_due(back_off_.until(), now)) {
    return;
  }
  Start start = settings_.start;
  seeks_other_gpu_ = !is_wanted();
  start.set_only_if_free(seeks_other_gpu_);
  started_with_ = settings_.start.SerializeAsString();
  is_outdated_ = false;
  why_unfit_.clear();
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

Bytes Model::likely_kept() const {
  return kept_.value_or(std::min(kLikelyKept, settings_.start.bytes() / 2));
}

// Only what has happened to the engine is stored. The other causes can pass, as when a second
// reload undoes the first.
std::string_view Model::why_retiring() const {
  if (pool_.is_closing() && queue_.empty()) {
    return "gpuadmit serve is stopping";
  }
  if (!is_listed_) {
    return "it is no longer in the file";
  }
  return is_outdated_ ? std::string_view("its settings have changed") : why_unfit_;
}

void Model::forget_old_failures(Instant now) {
  const bool has_run = state_ == State::kReady || state_ == State::kAsleep;
  if (has_run && !failure_ && now - since_ >= BackOff::kLongest) {
    back_off_.forget_failures();
  }
}

void Model::enter(State state, Instant now) {
  forget_old_failures(now);
  if (state_ == State::kWaiting) {
    seeks_other_gpu_ = false;
  }
  state_ = state;
  since_ = now;
  yielding_ = Yielding(pool_, *this, now);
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
    const std::string_view why = why_retiring();
    return cat(settings_.name, " must stop, because ",
               why.empty() ? cat("it is the turn of ", yielding_.closed_for()) : std::string(why),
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
         pool_.is_due(queue_.front().since + wait, now)) {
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
