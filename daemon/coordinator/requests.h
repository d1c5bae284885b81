// Checks an Acquire field by field, and turns it into the ledger's request.
#pragma once

#include "daemon/process/caller.h"
#include "daemon/settings/settings.h"
#include "gpuadmit/v1/admission.pb.h"

namespace gpuadmit::daemon {

// Fills in everything except what must be looked up: the process or the cgroup to bind.
Result<core::Request> read_request(const v1::AcquireRequest& in, const Caller& caller,
                                   const Settings& settings,
                                   const std::vector<core::DeviceName>& names);
// Refuses, or cuts, what is beyond the config's limits for this caller.
Status apply_limits(const Caller& caller, const Settings& settings, core::Request& request);
Result<std::vector<std::string>> read_pods(
    const google::protobuf::RepeatedPtrField<std::string>& pods);
// Reads a field of milliseconds that must be above 0.
Result<Duration> read_span(std::string_view field, std::uint64_t ms);
// Nothing where the holder says that it is busy.
Result<std::optional<core::Idle>> read_idle(const v1::SetIdleRequest& in, Bytes granted);

}  // namespace gpuadmit::daemon
