#include "client/cli/values.h"

#include <cmath>

namespace gpuadmit::cli {

namespace {

Result<std::uint32_t> share_in(std::string_view text) {
  return lowercase(trim(text)) == "all" ? parse_share("100%") : parse_share(text);
}

bool is_share(std::string_view text) {
  return lowercase(trim(text)) == "all" || text.find('%') != std::string_view::npos;
}

Status parse_auto(std::string_view text, AcquireRequest& request) {
  request.auto_size = true;
  const std::string_view first = trim(trim(text).substr(std::string_view("auto").size()));
  if (first.empty()) {
    return Done{};
  }
  if (!first.starts_with(':') || first.size() == 1 || is_share(first.substr(1)) ||
      first.find("..") != std::string_view::npos) {
    return invalid(quote(text), " is not auto, or auto with a first size, such as auto:20GiB");
  }
  GPUADMIT_ASSIGN(request.bytes, parse_request_size(first.substr(1)));
  return Done{};
}

}  // namespace

Status parse_memory(const std::string& text, AcquireRequest& request) {
  if (lowercase(trim(text)).starts_with("auto")) {
    return parse_auto(text, request);
  }
  const std::size_t dots = text.find("..");
  if (const std::string least = text.substr(0, dots); is_share(least)) {
    GPUADMIT_ASSIGN(request.share_ppm, share_in(least));
  } else {
    if (const Result<Bytes> size = parse_size(least); !size) {
      return invalid(size.error().message,
                     ". Or write a share such as 50%, all, or 8GiB.. for at least that");
    }
    GPUADMIT_ASSIGN(request.bytes, parse_request_size(least));
  }
  if (dots == std::string::npos) {
    return Done{};
  }
  const std::string most = lowercase(trim(text.substr(dots + 2)));
  if (most.empty() || most == "all" || most == "100%") {
    request.max_bytes = kMaxBytes;
  } else if (is_share(most)) {
    return invalid(quote(text), " ends in a share; end it in a size, or in .. for all that fits");
  } else {
    GPUADMIT_ASSIGN(request.max_bytes, parse_request_size(text.substr(dots + 2)));
  }
  return request.max_bytes < request.bytes ? invalid(quote(text), " has its larger size first")
                                           : Status(Done{});
}

std::string format_memory(const AcquireRequest& request) {
  const auto in_mib = [](Bytes bytes) { return cat((bytes + kMiB - 1) / kMiB, "MiB"); };
  if (request.auto_size) {
    return request.bytes == 0 ? "auto" : "auto:" + in_mib(request.bytes);
  }
  return cat(request.share_ppm > 0 ? cat(request.share_ppm / 1e4, "%") : in_mib(request.bytes),
             request.max_bytes ? ".." : "",
             request.max_bytes && largest_size(request) ? in_mib(*request.max_bytes) : "");
}

std::optional<Bytes> largest_size(const AcquireRequest& request) {
  const Bytes most = request.max_bytes.value_or(request.bytes);
  return request.auto_size || most == 0 || most == kMaxBytes ? std::nullopt : std::optional(most);
}

Result<Duration> parse_time_limit(std::string_view text) {
  return lowercase(text) == "forever" ? kForever : parse_span(text);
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
