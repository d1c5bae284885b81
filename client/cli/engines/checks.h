// What is wrong with the way an engine is started, as far as that is known before its grant.
#pragma once

#include "client/cli/engines/recognise.h"

namespace gpuadmit::cli {

// Each adds its warnings, and fails for what must not be started.
// Whatever holds the engine to its grant.
Status check_placement(const Invocation& call, std::uint32_t gpu_count, bool is_enforced,
                       Argv& warnings);
// Where only its own size setting does. `most` is the largest that the grant can be.
Status check_sizing(const Invocation& call, std::optional<Bytes> most, Argv& warnings);

// Turns a failure into a warning where the engine may never be started like that. One with the
// code kFailedPrecondition rests on no value of a flag.
Status if_certain(const Invocation& call, const Status& status, Argv& warnings);

// The name of a size setting of the user's, whose meaning a smaller GPU would change, or "".
std::string own_size_setting(const EngineTable& table, const Argv& command);

}  // namespace gpuadmit::cli
