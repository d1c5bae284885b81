#include "client/cli/run/eviction.h"

#include "client/cli/console.h"
#include "client/cli/phrases.h"
#include "core/base/text.h"
#include "os/sleep.h"

namespace gpuadmit::cli {
namespace {

// To find the descendants means to read all of /proc, which takes longer than many commands take to
// die.
constexpr Duration kHeadStart{5};

}  // namespace

void Eviction::update(const v1::Grant& grant) {
  const Duration left = clamp_span(grant.recall().deadline_in_ms());
  {
    const std::scoped_lock lock(mutex_);
    if (finished_ || has_killed_ || grant.has_ending()) {
      return;
    }
    const bool was_recalled = std::exchange(is_recalled_, grant.has_recall());
    if (!is_recalled_) {
      if (was_recalled && !has_stopped_) {
        tree_.stop_terminating();
        say(cat("gpuadmit: grant ", grant.id(), " is no longer recalled. The command has had its ",
                "SIGTERM, and gets no SIGKILL"));
      }
      return;
    }
    deadline_ = Clock::now() + left;
    if (!was_recalled) {
      // The signal comes first, since a write to stderr can block.
      tree_.terminate_command();
      sweeper_ = std::jthread([this](const std::stop_token& needless) {
        if (os::sleep_for(kHeadStart, needless)) {
          tree_.terminate_descendants();
        }
      });
      say(cat("gpuadmit: ", recalled_for(grant), "; the command gets SIGTERM now, and SIGKILL in ",
              format_duration(std::chrono::round<std::chrono::seconds>(left))));
    }
  }
  timer_ = std::jthread([this, left](const std::stop_token& replaced) {
    if (os::sleep_for(left, replaced)) {
      kill_if_due();
    }
  });
}

void Eviction::kill_if_due() {
  const std::scoped_lock lock(mutex_);
  if (!finished_ && (is_recalled_ || has_stopped_) && Clock::now() >= deadline_) {
    has_killed_ = true;
    tree_.kill_all();
    say("gpuadmit: the grace is over; the command gets SIGKILL");
  }
}

bool Eviction::has_stopped_command() {
  const std::scoped_lock lock(mutex_);
  return has_stopped_ = is_recalled_ || Clock::now() < deadline_;
}

void Eviction::finish() {
  const std::scoped_lock lock(mutex_);
  finished_ = true;
}

}  // namespace gpuadmit::cli
