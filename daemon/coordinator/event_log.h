// Describes what happens, as events in the store and as lines in the log.
#pragma once

#include <map>
#include <vector>

#include "core/ledger.h"
#include "daemon/base/loop.h"
#include "daemon/settings/settings.h"
#include "daemon/store/store.h"
#include "gpuadmit/v1/devices.pb.h"

namespace gpuadmit::daemon {

class EventLog {
 public:
  EventLog(const CurrentSettings& settings, store::Store& store, const core::Ledger& ledger,
           std::int64_t last_event)
      : settings_(settings), store_(store), ledger_(ledger), last_event_(last_event) {}

  void granted(const core::Grant& grant);
  void changed(const core::Grant& grant, core::Change change);
  void refused(const core::Request& request, const Refusal& refusal);
  void noticed(const core::Device& device, const Use& use);
  // `device` is empty for all. An Xid or a fault also lists who has the device's memory.
  void note(v1::Event::Kind kind, LogLevel level, const core::DeviceId& device,
            const std::string& message);

  // Removes this batch's events about a grant or a growth that has been undone.
  void retract(core::GrantId id);
  // Runs after the batch's commit.
  void end_batch();
  // Erases the oldest events beyond the limit, if there are at least so many.
  void trim(std::int64_t least);

 private:
  v1::Event about(const core::Grant& grant, v1::Event::Kind kind, std::string_view what) const;
  void add_uses(v1::Event& event) const;
  void ended(const core::Grant& grant);
  void recalled(const core::Grant& grant);
  void late(const core::Grant& grant);
  void append(v1::Event event, LogLevel level, std::optional<core::GrantId> retractable = {});

  const CurrentSettings& settings_;
  store::Store& store_;
  const core::Ledger& ledger_;
  std::int64_t last_event_;
  std::int64_t trimmed_at_ = 0;
  std::vector<std::pair<core::GrantId, std::int64_t>> retractable_;
  std::map<std::uint32_t, Instant> last_refusal_;  // by uid
};

}  // namespace gpuadmit::daemon
