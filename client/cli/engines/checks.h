// What is wrong with the way an engine is started, as far as that is known before its grant.
#pragma once

#include "client/cli/engines/recognise.h"

namespace gpuadmit::cli {

// Both checks add their warnings, and fail for what must not be started.
// This one applies with the limit and without it.
Status check_placement(const Invocation& call, std::uint32_t gpu_count, bool is_enforced,
                       Argv& warnings);
// This one applies where only the engine's own size setting keeps it within its grant. `most` is
// the largest that the grant can be.
Status check_sizing(const Invocation& call, std::optional<Bytes> most, Argv& warnings);

// Turns a failure into a warning where the engine may never be started like that. That includes one
// that rests on a script's variables, which a failure with the code kFailedPrecondition never does.
Status if_certain(const Invocation& call, const Status& status, Argv& warnings);

// The name of a size setting of the user's, whose meaning a smaller GPU would change, or "".
std::string own_size_setting(const EngineTable& table, const Argv& command);

}  // namespace gpuadmit::cli
