// Checks an Acquire field by field, and turns it into the ledger's request.
#pragma once

#include "core/grants/grant.h"
#include "daemon/coordinator/fleet.h"
#include "daemon/process/caller.h"
#include "gpuadmit/v1/admission.pb.h"

namespace gpuadmit::daemon {

// All but the process to bind.
Result<core::Request> read_request(const v1::AcquireRequest& in, const Caller& caller,
                                   const Settings& settings, Fleet& fleet);
// A span that must be above 0.
Result<Duration> read_span(std::string_view field, std::uint64_t ms);

}  // namespace gpuadmit::daemon
