// Keeps the usage, the peaks and the users' shares, and has a thread of its own store them.
#pragma once

#include <atomic>

#include "daemon/base/loop.h"
#include "daemon/base/swappable.h"
#include "daemon/usage/meter.h"
#include "daemon/usage/usage_file.h"

namespace gpuadmit::usage {

// All its methods run on the loop.
class Recorder {
 public:
  Recorder(daemon::Loop& loop, core::Ledger& ledger, const std::string& state_dir);
  // Waits until all that has been handed over is written.
  ~Recorder();

  // When the ledger has recovered, and has its first samples.
  void start(const std::string& boot_id);
  void granted(const core::Grant& grant) { note_size(grant); }
  void changed(const core::Grant& grant, core::Change change);
  void waited(const core::Waiter& waiter);
  // Once each sample interval.
  void tick();
  // Stores all up to now. `then` runs after that, on the other thread, and is given problem().
  using Then = std::function<void(const std::string&)>;
  void flush(Then then = [](const std::string& /*problem*/) {});

  [[nodiscard]] const PeakHistory& peaks() const { return peaks_; }
  // Why the last write failed, or empty.
  [[nodiscard]] std::string problem() const { return *problem_.read(); }

 private:
  void note_size(const core::Grant& grant);
  void flush_by(daemon::Instant when);
  void note_outcome(const Status& outcome);

  core::Ledger& ledger_;
  Meter meter_{ledger_};
  PeakHistory peaks_;
  std::vector<store::Row> peak_rows_;
  Checkpoint checkpoint_;
  bool started_ = false;
  daemon::Instant flushed_at_;
  std::unique_ptr<daemon::Loop::Timer> timer_;
  daemon::Swappable<std::string> problem_;
  std::atomic<int> writes_under_way_ = 0;
  UsageFile file_;
  daemon::Loop writer_;
  daemon::LoopThread thread_{writer_};
};

}  // namespace gpuadmit::usage
