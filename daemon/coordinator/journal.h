// Puts what happens into the store, as state and as events, and into the log.
#pragma once

#include <map>
#include <vector>

#include "core/ledger.h"
#include "daemon/base/log.h"
#include "daemon/store/store.h"
#include "gpuadmit/v1/devices.pb.h"

namespace gpuadmit::daemon {

class Journal {
 public:
  Journal(store::Store& store, const core::Ledger& ledger, std::int64_t last_event,
          std::uint32_t most_events)
      : store_(store), ledger_(ledger), last_event_(last_event), most_events_(most_events) {}

  // Commits at once, and leaves no trace if that fails.
  Status store_grant(const core::Grant& grant, bool is_new);
  void changed(const core::Grant& grant, core::Change change);
  void forgotten(core::GrantId id) { forgotten_.push_back(id); }
  void refused(const core::Request& request, const Refusal& refusal);
  void noticed(const core::Device& device, const Use& use);
  // `device` is empty for all. An Xid and a fault come with who has the device's memory.
  void note(v1::Event::Kind kind, LogLevel level, const core::DeviceId& device,
            const std::string& message);

  void commit();
  // Once each interval: writes what was not worth a commit of its own.
  void tidy();

 private:
  v1::Event about(const core::Grant& grant, v1::Event::Kind kind, std::string_view what) const;
  void add_uses(v1::Event& event) const;
  void ended(const core::Grant& grant, const core::EndCause& ending);
  void append(v1::Event event, LogLevel level);
  store::Row next_row(v1::Event& event) const;
  Status commit_with(const std::vector<store::Row>& extra);
  void erase_forgotten();

  store::Store& store_;
  const core::Ledger& ledger_;
  std::int64_t last_event_;
  const std::uint32_t most_events_;
  std::int64_t trimmed_at_ = 0;
  std::vector<core::GrantId> forgotten_;
  std::map<std::uint32_t, core::Instant> last_refusal_;  // by uid
};

}  // namespace gpuadmit::daemon
