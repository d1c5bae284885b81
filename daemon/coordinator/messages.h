// Fills API messages from the ledger's grants, waiters and refusals.
#pragma once

#include "core/ledger.h"
#include "gpuadmit/v1/devices.pb.h"

namespace gpuadmit::daemon {

std::uint64_t unix_ms(core::Instant instant);
// It has no memory yet, and so no kind.
v1::Use waiter_to_api(const Use& waiter);

void fill(const core::Ledger& ledger, const core::Grant& grant, v1::Grant& out);
// Of a grant that has ended, only the id and the ending are left.
void fill_ended(const core::Ledger& ledger, core::GrantId id, v1::Grant& out);
void fill(const core::Ledger& ledger, const core::Waiter& waiter, v1::Waiter& out);
void fill(const core::DetailedRefusal& refusal, v1::Refusal& out);

}  // namespace gpuadmit::daemon
