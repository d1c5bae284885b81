// The WatchGrant streams. Each is sent its grant as it is and after each change, until it ends.
#pragma once

#include <map>

#include "core/ledger.h"
#include "daemon/coordinator/outbox.h"
#include "gpuadmit/v1/admission.pb.h"

namespace gpuadmit::daemon {

class GrantWatchers {
 public:
  GrantWatchers(const core::Ledger& ledger, Outbox& outbox) : ledger_(ledger), outbox_(outbox) {}

  void add(core::GrantId id, const CallPtr& call);
  void changed(const core::Grant& grant, core::Change change);
  // Runs after the commit, so that no watcher hears of a change that a crash would lose.
  void send_updates();
  void fail_all(const Error& error);

 private:
  const core::Ledger& ledger_;
  Outbox& outbox_;
  std::multimap<core::GrantId, CallPtr> watchers_;
  std::vector<std::pair<CallPtr, v1::Grant>> first_messages_;
  std::map<core::GrantId, v1::Grant> updates_;
};

}  // namespace gpuadmit::daemon
