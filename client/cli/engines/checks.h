// What is wrong with the way an engine is started, as far as that is known before its grant.
#pragma once

#include "client/cli/engines/invocation.h"

namespace gpuadmit::cli {

// Each adds its warnings, and fails for what must not be started.
// Whatever holds the engine to its grant.
Status check_placement(const Invocation& call, std::uint32_t gpu_count, bool is_enforced,
                       Argv& warnings);
// Where only its own size setting does. `most` is the largest that the grant can be.
Status check_sizing(const Invocation& call, Bytes most, Argv& warnings);

// A size setting of the user's, of any engine, whose meaning a smaller GPU would change.
std::optional<Invocation::Value> own_size_setting(const EngineTable& table, const Invocation& call,
                                                  const Argv& command);

// Whether the value comes from one of our variables, and so fits.
inline bool follows_grant(const std::string& value) {
  return value.find("GPUADMIT_") != std::string::npos;
}

}  // namespace gpuadmit::cli
