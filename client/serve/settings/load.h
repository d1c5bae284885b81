// Reads the file of models with its keys, and checks each command as `gpuadmit run` would.
#pragma once

#include "client/serve/settings/settings.h"

namespace gpuadmit::serve {

Result<Settings> load_settings(const std::string& file);

}  // namespace gpuadmit::serve
