#include "daemon/coordinator/grant_watchers.h"

#include "daemon/coordinator/messages.h"

namespace gpuadmit::daemon {

void GrantWatchers::add(core::GrantId id, const CallPtr& call) {
  v1::Grant& first = first_messages_.emplace_back(call, v1::Grant()).second;
  if (const core::Grant* grant = ledger_.grant(id)) {
    fill(ledger_, *grant, first);
    call->on_cancel = [this, place = watchers_.emplace(id, call)] { watchers_.erase(place); };
  } else {
    fill_ended(ledger_, id, first);
  }
}

// An unsent update is kept current even if its watchers have gone, since a new watcher that comes
// in the same batch is sent it too.
void GrantWatchers::changed(const core::Grant& grant, core::Change change) {
  // A new peak matters only to `run --enforce`, which warns of use that its library does not see.
  const bool may_escape = grant.limit.bytes > 0 && !grant.limit.attached;
  if ((change != core::Change::kPeak || may_escape) &&
      (watchers_.contains(grant.id) || updates_.contains(grant.id))) {
    fill(ledger_, grant, updates_[grant.id] = {});
  }
}

void GrantWatchers::send_updates() {
  for (const auto& [call, grant] : std::exchange(first_messages_, {})) {
    call->push(grant);
  }
  for (const auto& [id, grant] : std::exchange(updates_, {})) {
    const auto [first, last] = watchers_.equal_range(id);
    for (auto watcher = first; watcher != last; ++watcher) {
      watcher->second->push(grant);
      if (grant.has_ending()) {
        outbox_.send(watcher->second, Done{});
      }
    }
    if (grant.has_ending()) {
      watchers_.erase(first, last);
    }
  }
}

void GrantWatchers::fail_all(const Error& error) {
  for (const auto& [id, call] : std::exchange(watchers_, {})) {
    outbox_.send(call, error);
  }
}

}  // namespace gpuadmit::daemon
