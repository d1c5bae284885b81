#include "daemon/coordinator/state_writer.h"

#include "core/base/text.h"
#include "daemon/base/log.h"

namespace gpuadmit::daemon {

Status StateWriter::store_grant(const core::Grant& grant, std::optional<Bytes> old_bytes) {
  if (!store_.problem().empty()) {
    return commit({store::row_of(grant)});
  }
  store_.put(store::row_of(grant));
  unstored_.try_emplace(grant.id, old_bytes);
  return Done{};
}

// A peak can rise with every sample, and no answer rests on it.
void StateWriter::changed(const core::Grant& grant, core::Change change) {
  if (change == core::Change::kOverrun) {
    return;
  }
  const bool can_wait = change == core::Change::kPeak || change == core::Change::kActivity;
  store_.put(store::row_of(grant), can_wait ? store::Urgency::kLater : store::Urgency::kSoon);
}

Status StateWriter::commit(const std::vector<store::Row>& extra, store::Urgency urgency) {
  const bool was_failing = !store_.problem().empty();
  Status committed = store_.commit(extra, urgency);
  if (committed) {
    unstored_.clear();
  }
  if (!was_failing && !store_.problem().empty()) {
    log_error(cat("nothing is granted until the state can be stored again: ", store_.problem()));
  } else if (was_failing && store_.problem().empty()) {
    log_info("the state can be stored again");
  }
  return committed;
}

StateWriter::Unstored StateWriter::commit_batch() {
  if (std::ssize(forgotten_) >= store::kRowsPerErasure) {
    erase_forgotten();
  }
  if (store_.commit_is_due() || !unstored_.empty()) {
    std::ignore = commit();
  }
  return std::exchange(unstored_, {});
}

void StateWriter::commit_everything() {
  erase_forgotten();
  std::ignore = commit();
}

void StateWriter::erase_forgotten() {
  for (const core::GrantId id : std::exchange(forgotten_, {})) {
    store_.put(store::erasure_of(id));
  }
}

}  // namespace gpuadmit::daemon
