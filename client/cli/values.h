// Reads the values that people give to flags.
#pragma once

#include "client/client.h"
#include "core/base/check.h"

namespace gpuadmit::cli {

// "20GiB", "50%" or "all"; one of those with ".." or "..20GiB"; "auto" or "auto:20GiB".
Status parse_memory(const std::string& text, AcquireRequest& request);
// As parse_memory() would read it.
std::string format_memory(const AcquireRequest& request);
// Nothing where only the daemon knows it.
std::optional<Bytes> largest_size(const AcquireRequest& request);
// A duration above 0, or "forever".
Result<Duration> parse_time_limit(std::string_view text);
// A duration, or "forever".
Result<Duration> parse_wait(std::string_view text);
// A duration above 0.
Result<Duration> parse_span(std::string_view text);
// A size, or 0.
Result<Bytes> parse_keep(std::string_view text);
Result<double> parse_worth(std::string_view text);
Result<std::string> parse_text(std::string_view text);

template <class Integer, Integer kLeast>
Result<Integer> parse_count(std::string_view text) {
  const auto number = parse_integer<Integer>(trim(text));
  if (!number || *number < kLeast) {
    return invalid(quote(text), " is not a whole number from ", kLeast, " to ",
                   std::numeric_limits<Integer>::max());
  }
  return *number;
}
inline constexpr auto kParsePositive = parse_count<std::uint32_t, 1>;

}  // namespace gpuadmit::cli
