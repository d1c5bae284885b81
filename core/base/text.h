// Short names for the libraries' text functions, and the one place that makes untrusted text safe
// to show.
#pragma once

#include <fmt/core.h>

#include <charconv>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace gpuadmit {

std::string concatenate(std::string_view format, fmt::format_args parts);

// Joins strings and integers.
template <class... Parts>
std::string cat(const Parts&... parts) {
  constexpr std::string_view kFields = "{}{}{}{}{}{}{}{}{}{}{}{}{}{}{}{}{}{}{}{}";
  static_assert(2 * sizeof...(parts) <= kFields.size());
  return concatenate(kFields.substr(0, 2 * sizeof...(parts)), fmt::make_format_args(parts...));
}

// The whole text as an integer, or nothing.
template <class Integer>
std::optional<Integer> parse_integer(std::string_view text, int base = 10) {
  Integer value{};
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, value, base);
  return error == std::errc{} && stop == end ? std::optional(value) : std::nullopt;
}

std::string lowercase(std::string_view text);
std::string_view trim(std::string_view text);
// Splits at any of `separators` and drops empty pieces.
std::vector<std::string_view> split(std::string_view text, std::string_view separators);
std::string join(const std::vector<std::string>& pieces, std::string_view separator);

bool is_utf8(std::string_view text);
// Spells control characters, direction overrides and invalid UTF-8 as \xNN.
std::string printable(std::string_view text);
// printable() in quotes, cut short if long.
std::string quote(std::string_view text);
// The candidate with the least edit distance from `word`.
std::string_view nearest(std::string_view word, const std::vector<std::string_view>& candidates);

}  // namespace gpuadmit
