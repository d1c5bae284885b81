#include "core/base/units.h"

#include <algorithm>
#include <array>
#include <optional>

#include "core/base/check.h"

namespace gpuadmit {
namespace {

__extension__ using Wide = unsigned __int128;
constexpr std::string_view kNumberCharacters = "0123456789._";

// `number` times `unit`, exact and rounded down, with anything past 64 bits given as 2^64.
std::optional<Wide> scaled(std::string_view number, std::uint64_t unit) {
  constexpr Wide kTooLarge = Wide{kMaxBytes} + 1;
  if (number.find_first_of("0123456789") == std::string_view::npos ||
      std::ranges::count(number, '.') > 1 || number.front() == '_' || number.back() == '_') {
    return std::nullopt;
  }
  const std::size_t point = std::min(number.find('.'), number.size());
  Wide whole = 0;
  for (const char digit : number.substr(0, point)) {
    if (digit != '_') {
      whole = std::min(whole * 10 + static_cast<unsigned>(digit - '0'), kTooLarge);
    }
  }
  Wide fraction = 0;
  for (std::size_t i = number.size() - 1; i > point; --i) {
    if (number[i] != '_') {
      fraction = (fraction + Wide{unit} * static_cast<unsigned>(number[i] - '0')) / 10;
    }
  }
  return std::min(whole * unit + fraction, kTooLarge);
}

// Removes from `text`, and returns, its leading characters that are in `set`.
std::string_view take(std::string_view& text, std::string_view set) {
  const std::string_view taken = text.substr(0, text.find_first_not_of(set));
  text = trim(text.substr(taken.size()));
  return taken;
}

std::optional<Bytes> size_unit(std::string_view unit) {
  if (unit.empty() || unit == "b" || unit == "bytes") {
    return 1;
  }
  const std::size_t power = std::string_view("kmgtp").find(unit.front());
  const std::string_view rest = unit.substr(1);
  if (power == std::string_view::npos ||
      !(rest.empty() || rest == "i" || rest == "ib" || rest == "b")) {
    return std::nullopt;
  }
  Bytes bytes = 1;
  for (std::size_t i = 0; i <= power; ++i) {
    bytes *= rest == "b" ? 1000 : kKiB;
  }
  return bytes;
}

struct TimeUnit {
  std::string_view name;
  std::int64_t milliseconds;
};
constexpr std::array<TimeUnit, 5> kTimeUnits = {
    {{"d", 86'400'000}, {"h", 3'600'000}, {"m", 60'000}, {"s", 1000}, {"ms", 1}}};

Status check_plain_number(std::string_view text) {
  if (trim(text).starts_with('-')) {
    return invalid(quote(text), " is negative");
  }
  if (text.find(',') != std::string_view::npos) {
    return invalid(quote(text), " has a comma, which could mark decimals or thousands; ",
                   "write 1.5 or 1500");
  }
  return Done{};
}

}  // namespace

Result<Bytes> parse_size(std::string_view text) {
  GPUADMIT_TRY(check_plain_number(text));
  const std::string lower = lowercase(trim(text));
  std::string_view rest = lower;
  const std::string_view number = take(rest, kNumberCharacters);
  const std::optional<Bytes> unit = size_unit(rest);
  const std::optional<Wide> bytes = unit ? scaled(number, *unit) : std::nullopt;
  if (!bytes) {
    return invalid(quote(text), " is not a size; write it like 20GiB, 1.5GiB, 500MB or 1048576B");
  }
  if (*bytes > kMaxBytes) {
    return invalid(quote(text), " is too large: a size must fit in 64 bits");
  }
  if (*unit == 1 && number.find_first_of("123456789", number.find('.')) != std::string_view::npos) {
    return invalid(quote(text), " is not a whole number of bytes; add a unit, such as GiB");
  }
  return static_cast<Bytes>(*bytes);
}

Result<Bytes> parse_request_size(std::string_view text) {
  GPUADMIT_ASSIGN(const Bytes bytes, parse_size(text));
  if (bytes == 0) {
    return invalid(quote(text), " must be more than 0 bytes");
  }
  if (bytes < kMiB && trim(text).find_first_not_of(kNumberCharacters) == std::string_view::npos) {
    return invalid(quote(text), " has no unit; did you mean ", bytes, "GiB or ", bytes,
                   "MiB? For bytes, write ", bytes, "B");
  }
  return bytes;
}

Result<std::uint32_t> parse_share(std::string_view text) {
  GPUADMIT_TRY(check_plain_number(text));
  std::string_view rest = trim(text);
  const std::optional<Wide> millionths = scaled(take(rest, kNumberCharacters), 10'000);
  if (!millionths || rest != "%") {
    return invalid(quote(text), " is not a share; write it like 50% or 12.5%");
  }
  if (*millionths == 0) {
    return invalid(quote(text), " is nothing; write a share above 0%, such as 25%, or a size");
  }
  if (*millionths > 1'000'000) {
    return invalid(quote(text), " is more than a GPU; write at most 100% or all, which is on each ",
                   "GPU, and ask for more GPUs");
  }
  return static_cast<std::uint32_t>(*millionths);
}

Result<Duration> parse_duration(std::string_view text) {
  GPUADMIT_TRY(check_plain_number(text));
  const std::string lower = lowercase(trim(text));
  if (lower == "0") {
    return Duration::zero();
  }
  std::string_view rest = lower;
  Wide total = 0;
  do {
    const std::string_view number = take(rest, kNumberCharacters);
    const std::string_view name = take(rest, "dhimns");
    const auto* unit = std::ranges::find(kTimeUnits, name == "min" ? "m" : name, &TimeUnit::name);
    const std::optional<Wide> part =
        unit == kTimeUnits.end() ? std::nullopt
                                 : scaled(number, static_cast<std::uint64_t>(unit->milliseconds));
    if (!part) {
      return invalid(quote(text), " is not a duration; give a unit, like 500ms, 30s, 5m, 8h or 7d");
    }
    total += *part;
  } while (!rest.empty());
  if (total > static_cast<Wide>(kForever.count())) {
    return invalid(quote(text), " is too long: the most is ", format_duration(kForever));
  }
  return Duration(static_cast<Duration::rep>(total));
}

std::string format_size(Bytes bytes) {
  if (bytes < kKiB) {
    return cat(bytes, " B");
  }
  constexpr std::array<std::string_view, 6> kNames = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  std::size_t index = 0;
  Bytes unit = kKiB;
  const auto tenths = [&] { return static_cast<Bytes>((Wide{bytes} * 10 + unit / 2) / unit); };
  for (; tenths() >= 10 * kKiB; unit *= kKiB) {
    ++index;
  }
  return cat(tenths() / 10, ".", tenths() % 10, " ", kNames[index]);
}

std::string format_exact_size(Bytes bytes) {
  return bytes < kKiB ? cat(bytes, " bytes") : cat(format_size(bytes), " (", bytes, " bytes)");
}

std::string format_duration(Duration duration) {
  std::string text;
  std::int64_t left = duration.count();
  for (const TimeUnit& unit : kTimeUnits) {
    const bool second = !text.empty();
    if (left >= unit.milliseconds) {
      text += cat(left / unit.milliseconds, unit.name);
      left %= unit.milliseconds;
    }
    if (second) {
      break;
    }
  }
  return text.empty() ? "0s" : text;
}

}  // namespace gpuadmit
