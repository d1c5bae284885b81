// Reads the file of models with its keys, and checks each command as `gpuadmit run` would.
#pragma once

#include "client/serve/settings/settings.h"

namespace gpuadmit::serve {

// A program that cannot be run. At the start, one is no reason to keep the other models from
// serving.
enum class Missing { kIsError, kIsWarning };

Result<Settings> load_settings(const std::string& file, Missing missing);

}  // namespace gpuadmit::serve
