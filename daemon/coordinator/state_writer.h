// Turns the ledger's changes into rows, and commits those of a whole batch of tasks together.
#pragma once

#include <map>
#include <vector>

#include "core/grants/grant_table.h"
#include "daemon/store/store.h"

namespace gpuadmit::daemon {

class StateWriter {
 public:
  // Grants that are new or have grown since the last commit. Each has its size from before the
  // growth, or nothing if it is new.
  using Unstored = std::map<core::GrantId, std::optional<Bytes>>;

  explicit StateWriter(store::Store& store) : store_(store) {}

  // The grant normally waits for the batch's commit. After a failed commit it gets one of its own,
  // so that the ledger can refuse it and there is nothing to undo.
  Status store_grant(const core::Grant& grant, std::optional<Bytes> old_bytes);
  void changed(const core::Grant& grant, core::Change change);
  void forgotten(core::GrantId id) { forgotten_.push_back(id); }

  // Ends a batch. Returns the grants that could not be stored, which the caller must undo.
  [[nodiscard]] Unstored commit_batch();
  // As Store::commit, and logs when the store begins or ceases to fail.
  Status commit(const std::vector<store::Row>& extra = {},
                store::Urgency urgency = store::Urgency::kSoon);
  // Writes the rows that were not worth a commit of their own, and retries after a failure.
  void commit_everything();

 private:
  void erase_forgotten();

  store::Store& store_;
  Unstored unstored_;
  std::vector<core::GrantId> forgotten_;
};

}  // namespace gpuadmit::daemon
