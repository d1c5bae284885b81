// Completes a model's command from what is known of its engine: loopback, names, routes and sleep.
#pragma once

#include "client/cli/arguments.h"
#include "client/serve/settings/settings.h"

namespace gpuadmit::serve {

// Errors begin with the model's key that they are about, as in "sleep: ...".
Status complete_command(const cli::EngineTable& engines, bool sleeps, ModelSettings& model,
                        Argv& warnings);
// What `gpuadmit run` would be given for this start.
cli::Arguments arguments_of(const Start& start);
// The same for a check in `serve` itself, which lacks the model's variables: `env` sets them.
cli::Arguments arguments_to_examine(Start start);

}  // namespace gpuadmit::serve
