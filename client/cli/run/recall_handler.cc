#include "client/cli/run/recall_handler.h"

#include "client/cli/console.h"
#include "client/cli/phrases.h"
#include "core/base/text.h"
#include "os/sleep.h"

namespace gpuadmit::cli {

std::jthread RecallHandler::kill_in(Duration time) {
  deadline_ = Clock::now() + time;
  timer_.request_stop();
  return std::exchange(timer_, std::jthread([this, time](const std::stop_token& needless) {
                         os::sleep_for(time, needless);
                         const std::scoped_lock lock(mutex_);
                         if (!needless.stop_requested() && !std::exchange(finished_, true)) {
                           tree_.kill_all();
                           say_in_passing("gpuadmit: the grace is over; the command gets SIGKILL");
                         }
                       }));
}

void RecallHandler::update(const v1::Grant& grant) {
  std::jthread replaced;
  const std::scoped_lock lock(mutex_);
  if (finished_ || has_stopped_ || grant.has_ending()) {
    return;
  }
  const bool was_recalled = std::exchange(is_recalled_, grant.has_recall());
  if (!is_recalled_) {
    if (was_recalled) {
      timer_.request_stop();
      tree_.stop_terminating();
      say_in_passing(cat("gpuadmit: grant ", grant.id(), " is no longer recalled\n",
                         "  The command gets no SIGKILL, but its exit will count as a stop."));
    }
    return;
  }
  // A second SIGTERM could interrupt the checkpoint that the first began.
  const bool needs_sigterm = !was_recalled && (!deadline_ || Clock::now() >= *deadline_);
  if (needs_sigterm) {
    tree_.terminate_descendants();
  }
  const Duration left = clamp_span(grant.recall().deadline_in_ms());
  grace_ = clamp_span(grant.grace_ms());
  replaced = kill_in(left);
  if (!was_recalled) {
    say_in_passing(cat("gpuadmit: ", recalled_for(grant), "\n  The command ",
                       needs_sigterm ? "gets SIGTERM now, and" : "has had its SIGTERM, and gets",
                       " SIGKILL in ",
                       format_duration(std::chrono::round<std::chrono::seconds>(left)), "."));
  }
}

bool RecallHandler::has_stopped_command() {
  std::jthread replaced;
  const std::scoped_lock lock(mutex_);
  has_stopped_ = deadline_.has_value();
  // What the command has left behind must go too.
  if (has_stopped_ && !is_recalled_) {
    tree_.terminate_all();
    replaced = kill_in(grace_);
  }
  return has_stopped_;
}

void RecallHandler::finish() {
  const std::scoped_lock lock(mutex_);
  finished_ = true;
}

}  // namespace gpuadmit::cli
