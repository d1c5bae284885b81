// Why a request gets no answer from an engine.
#pragma once

#include <string>

#include "core/base/units.h"

namespace gpuadmit::serve {

struct Problem {
  unsigned status = 0;  // of HTTP
  std::string code;     // for programs, such as "model_not_found"
  std::string message;
  Duration retry_after{};
};

}  // namespace gpuadmit::serve
