// Turns what the ledger holds, over time, into hourly sums. Lengths of time come from the clock
// that runs from boot, so a change of the host's clock only moves them to another hour.
#pragma once

#include <unordered_map>

#include "core/ledger.h"
#include "daemon/usage/hours.h"

namespace gpuadmit::usage {

struct Moment {
  core::Instant instant;
  Duration unix_time{};
};

class Meter {
 public:
  explicit Meter(const core::Ledger& ledger) : ledger_(ledger) {}

  // Once. The grants and waiters that a restart has recovered count from `counted_until` on.
  void start(core::Instant counted_until, Moment now);
  // When a grant begins, changes its size, or ends.
  void note(const core::Grant& grant, Moment now);
  // When a waiter leaves the queue.
  void count_waited(const core::Waiter& waiter, Moment now);
  // The use that samples show, up to now. Call it as often as they come.
  void count_use(Moment now);
  // Counts everything up to now, and hands over what has not been handed over before.
  Hours take(Moment now);

 private:
  struct Held {
    core::Instant since;
    Bytes bytes = 0;
  };
  struct Subject {
    const std::string& user;
    const std::string& label;
    const std::string& device;
  };

  void add(const Subject& subject, const Amounts& each_second, core::Instant from, Moment to);
  void count_granted(const core::Grant& grant, Held& held, Moment now);
  void count_use_of(const core::Grant& grant, core::Instant from, Moment now);

  const core::Ledger& ledger_;
  std::unordered_map<core::GrantId, Held> held_;
  core::Instant use_counted_until_ = core::kNever;
  core::Instant waits_counted_until_ = core::kNever;
  Hours hours_;
};

}  // namespace gpuadmit::usage
