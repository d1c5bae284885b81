// Gives an engine the settings that keep it within a grant.
#pragma once

#include "client/cli/engines/invocation.h"
#include "os/spawn.h"

namespace gpuadmit::cli {

// The grant as the engine will reckon with it.
std::vector<GrantedGpu> as_seen_by(const Invocation& call, std::vector<GrantedGpu> gpus);

// The user's own value is kept if it fits, and otherwise refused.
Status size_engine(const Invocation& call, const std::vector<GrantedGpu>& gpus,
                   os::Command& command);
// For an engine that the command may or may not use. An inherited value is lowered to fit.
void size_possible_engine(const Invocation& call, const std::vector<GrantedGpu>& gpus,
                          os::Command& command);

// Empty for an engine that is not gated.
std::string health_url(const Invocation& call);

}  // namespace gpuadmit::cli
