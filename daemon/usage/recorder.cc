#include "daemon/usage/recorder.h"

#include <future>

#include "daemon/base/log.h"

namespace gpuadmit::usage {
namespace {

using daemon::Instant;

// A crash loses what has happened since the last write, but for the grants and waiters that outlast
// it. So a change is written within the first of these, and mere holding within the second.
constexpr Duration kAfterChange = std::chrono::seconds(1);
constexpr Duration kWhileHolding = std::chrono::seconds(30);

Moment present() {
  const auto since_1970 = std::chrono::system_clock::now().time_since_epoch();
  return {daemon::now(), std::max(Duration::zero(), std::chrono::floor<Duration>(since_1970))};
}

}  // namespace

Recorder::Recorder(daemon::Loop& loop, core::Ledger& ledger, const std::string& state_dir)
    : ledger_(ledger), file_(usage_path(state_dir)) {
  // A disk that hangs must not let the updates pile up.
  timer_ = loop.timer(
      [this] { writes_under_way_ > 1 ? flush_by(daemon::now() + kAfterChange) : flush(); });
  note_outcome(file_.load(checkpoint_, peaks_));
}

Recorder::~Recorder() {
  std::promise<void> written;
  writer_.post([&] { written.set_value(); });
  written.get_future().wait();
}

void Recorder::note_outcome(const Status& outcome) {
  const std::string why = outcome ? "" : outcome.error().message;
  if (why != problem()) {
    outcome ? daemon::log_info("usage can be stored again")
            : daemon::log_warning("usage is not stored: " + why);
    problem_.swap(why);
  }
}

void Recorder::start(const std::string& boot_id) {
  const Moment now = present();
  const bool is_same_boot = checkpoint_.time_ms() > 0 && checkpoint_.boot_id() == boot_id;
  // Only the host's clock tells how long ago an earlier boot was.
  const Duration ago = std::clamp(now.unix_time - Duration(checkpoint_.unix_ms()), {}, kForever);
  const Instant stored_at = is_same_boot
                                ? std::min(Instant(Duration(checkpoint_.time_ms())), now.instant)
                                : now.instant - ago;
  for (const Checkpoint::Share& share : checkpoint_.shares()) {
    ledger_.shares().restore(share.uid(), share.gib_seconds(), stored_at);
  }
  meter_.start(is_same_boot ? stored_at : Instant(), now);
  checkpoint_.set_boot_id(boot_id);
  started_ = true;
  flush_by(now.instant + kAfterChange);
}

void Recorder::flush_by(Instant when) {
  if (started_) {
    timer_->wake_by(when);
  }
}

void Recorder::note_size(const core::Grant& grant) {
  meter_.note(grant, present());
  flush_by(flushed_at_ + kAfterChange);
}

void Recorder::changed(const core::Grant& grant, core::Change change) {
  if (started_ && (grant.ended() || change == core::Change::kResized)) {
    note_size(grant);
  }
  if (grant.ended() || change == core::Change::kLingers) {
    peaks_.learn(grant, peak_rows_);
    if (!peak_rows_.empty()) {
      flush_by(daemon::now());
    }
  }
}

void Recorder::waited(const core::Waiter& waiter) {
  meter_.count_waited(waiter, present());
  flush_by(flushed_at_ + kAfterChange);
}

void Recorder::tick() {
  if (started_) {
    meter_.count_use(present());
    flush_by(flushed_at_ + kWhileHolding);
  }
}

void Recorder::flush(Then then) {
  const Moment now = present();
  flushed_at_ = now.instant;
  Update update{meter_.take(now), std::exchange(peak_rows_, {})};
  if (update.hours.empty() && update.peaks.empty() && problem().empty()) {
    writer_.post([this, then = std::move(then)] { then(problem()); });
    return;
  }
  update.checkpoint.set_boot_id(checkpoint_.boot_id());
  update.checkpoint.set_time_ms(
      std::chrono::floor<Duration>(now.instant.time_since_epoch()).count());
  update.checkpoint.set_unix_ms(now.unix_time.count());
  for (const auto& [uid, sum] : ledger_.shares().all(now.instant)) {
    Checkpoint::Share& share = *update.checkpoint.add_shares();
    share.set_uid(uid);
    share.set_gib_seconds(sum);
  }
  ++writes_under_way_;
  writer_.post([this, update = std::move(update), then = std::move(then)] {
    note_outcome(file_.write(update));
    --writes_under_way_;
    then(problem());
  });
}

}  // namespace gpuadmit::usage
