// What each user has now, for the status and the metrics.
#pragma once

#include "core/ledger.h"
#include "gpuadmit/v1/devices.pb.h"

namespace gpuadmit::daemon {

// The largest first. Those past `most` are summed up in one more.
std::vector<v1::UserStatus> status_of_users(const core::Ledger& ledger, std::size_t most);

}  // namespace gpuadmit::daemon
