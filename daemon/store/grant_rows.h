// Grants and waiters as rows of the database, and back.
#pragma once

#include <vector>

#include "core/grants/request_log.h"
#include "core/schedule/waiter.h"
#include "daemon/store/database.h"

namespace gpuadmit::store {

Row row_of(const core::Grant& grant);
Row row_of(const core::Waiter& waiter);
inline Row erasure_of(core::GrantId id) { return {Table::kGrants, static_cast<std::int64_t>(id)}; }
inline Row erasure_of(const core::Waiter& waiter) {
  return {Table::kWaiters, static_cast<std::int64_t>(waiter.arrival)};
}

Status read_grants(Database& database, std::vector<core::Grant>& live,
                   std::vector<core::EndedGrant>& ended);
Status read_waiters(Database& database, std::vector<core::Waiter>& waiters);

}  // namespace gpuadmit::store
