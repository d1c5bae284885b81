// Decides from a request's path who answers it, and keeps it away from the engines' own routes.
#pragma once

#include <functional>
#include <vector>

#include "client/serve/base/problem.h"

namespace gpuadmit::serve {

struct Route {
  enum class Kind { kHealth, kMetrics, kAllModels, kOneModel, kEngine };

  Kind kind = Kind::kEngine;
  std::string model;      // it may be unknown
  std::string target;     // for the engine
  bool is_named = false;  // by the path. Otherwise `model` is the query's, and a body's comes first
};

// Names may have slashes, so the longest that `is_model` knows is taken. The private paths are in
// lower case, and have neither a query nor a last slash.
Result<Route, Problem> find_route(std::string_view target,
                                  const std::function<bool(std::string_view)>& is_model,
                                  const std::vector<std::string>& private_paths);

}  // namespace gpuadmit::serve
