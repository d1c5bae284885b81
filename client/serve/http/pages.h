// The answers that `serve` gives by itself: errors, the list of models, health and metrics.
#pragma once

#include "client/serve/http/request_reader.h"
#include "client/serve/policy/pool.h"

namespace gpuadmit::serve {

struct Page {
  std::string body;
  unsigned status = 200;
  std::string fields = "Content-Type: application/json\r\n";

  // With its head, as the answer to that request.
  [[nodiscard]] std::string text(const Request& request) const;
};

// In OpenAI's shape.
Page page_of(const Problem& problem);
Problem unknown_model(const Pool& pool, std::string_view name);
Page health_page();
// Of all, where `only` is null. `created` is a Unix time.
Page models_page(const Pool& pool, const Model* only, std::int64_t created);
Page metrics_page(const Pool& pool, std::size_t connections);

}  // namespace gpuadmit::serve
