#include "client/cli/values.h"

#include <cmath>

namespace gpuadmit::cli {

Status parse_memory(const std::string& text, AcquireRequest& request) {
  const std::size_t dots = text.find("..");
  GPUADMIT_ASSIGN(request.bytes, parse_request_size(text.substr(0, dots)));
  if (dots != std::string::npos) {
    GPUADMIT_ASSIGN(request.max_bytes, parse_request_size(text.substr(dots + 2)));
    if (request.max_bytes < request.bytes) {
      return invalid(quote(text), " has its larger size first");
    }
  }
  return Done{};
}

Result<Duration> parse_wait(std::string_view text) {
  return lowercase(text) == "forever" ? kForever : parse_duration(text);
}

Result<Duration> parse_span(std::string_view text) {
  auto span = parse_duration(text);
  return span && *span == Duration::zero() ? invalid("must be above 0") : span;
}

Result<Bytes> parse_keep(std::string_view text) {
  const Result<Bytes> bytes = parse_size(text);
  return bytes && *bytes == 0 ? bytes : parse_request_size(text);
}

Result<double> parse_worth(std::string_view text) {
  double worth = 0;
  const std::string_view number = trim(text);
  const char* end = number.data() + number.size();
  if (const auto [stop, error] = std::from_chars(number.data(), end, worth);
      error != std::errc{} || stop != end || !std::isfinite(worth) || worth < 0) {
    return invalid(quote(text), " is not a number, 0 or more");
  }
  return worth;
}

Result<std::string> parse_text(std::string_view text) {
  if (text.empty() || !is_utf8(text)) {
    return invalid("must be UTF-8 text that is not empty");
  }
  return std::string(text);
}

}  // namespace gpuadmit::cli
