// The environment variables that tell a command what it has been granted.
#pragma once

#include <map>
#include <string>

#include "gpuadmit/v1/types.pb.h"

namespace gpuadmit::cli {

std::map<std::string, std::string> variables_of(const v1::Grant& grant,
                                                const std::string& fraction);

}  // namespace gpuadmit::cli
