// Finds the model that a request's body names, in JSON or in a multipart form.
#pragma once

#include "client/serve/base/problem.h"

namespace gpuadmit::serve {

inline constexpr std::size_t kDeepestJson = 128;

// Where it is named twice, the last counts, as it does for the engines.
Result<std::string, Problem> model_in_body(std::string_view content_type, std::string_view body);

}  // namespace gpuadmit::serve
