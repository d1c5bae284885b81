// Sizes and durations: their arithmetic, and how people write them.
#pragma once

#include <chrono>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>

#include "result.h"

namespace gpuadmit {

using Bytes = std::uint64_t;
inline constexpr Bytes kKiB = 1024;
inline constexpr Bytes kMiB = 1024 * kKiB;
inline constexpr Bytes kGiB = 1024 * kMiB;
inline constexpr Bytes kMaxBytes = std::numeric_limits<Bytes>::max();

constexpr Bytes saturating_add(Bytes a, Bytes b) { return a > kMaxBytes - b ? kMaxBytes : a + b; }
constexpr Bytes saturating_sub(Bytes a, Bytes b) { return a > b ? a - b : 0; }
constexpr Bytes saturating_mul(Bytes a, Bytes b) {
  Bytes product = 0;
  return __builtin_mul_overflow(a, b, &product) ? kMaxBytes : product;
}

using Duration = std::chrono::milliseconds;
// The longest duration anywhere, ten years. As a wait it means "without limit".
inline constexpr Duration kForever = std::chrono::hours(24 * 3650);

constexpr Duration clamp_span(std::uint64_t ms) {
  return ms < static_cast<std::uint64_t>(kForever.count()) ? Duration(ms) : kForever;
}

// "20GiB", "20Gi" and "20G" are binary, "20GB" is decimal, and a bare number is bytes.
Result<Bytes> parse_size(std::string_view text);
// As parse_size, for memory that someone asks for: 0 is an error, and a bare number below 1 MiB
// is taken for a forgotten unit.
Result<Bytes> parse_request_size(std::string_view text);
// Millionths, of "50%" or "12.5%": above 0, and at most all.
Result<std::uint32_t> parse_share(std::string_view text);
// "500ms", "30s", "5m", "1h", "2d", "1h30m" or "0".
Result<Duration> parse_duration(std::string_view text);

// "76.1 GiB"
std::string format_size(Bytes bytes);
// "76.1 GiB (81747155019 bytes)"
std::string format_exact_size(Bytes bytes);
// The two largest units: "1h30m".
std::string format_duration(Duration duration);

}  // namespace gpuadmit
