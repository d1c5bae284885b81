// Fills API messages from the ledger's grants and waiters.
#pragma once

#include "core/ledger.h"
#include "gpuadmit/v1/devices.pb.h"

namespace gpuadmit::daemon {

std::uint64_t unix_ms(core::Instant instant);

void fill(const core::Ledger& ledger, const core::Grant& grant, v1::Grant& out);
// Of a grant that has ended, only the id and the ending are left.
void fill_ended(const core::Ledger& ledger, core::GrantId id, v1::Grant& out);
void fill(const core::Waiter& waiter, std::uint32_t position, v1::Waiter& out);

}  // namespace gpuadmit::daemon
