#include "client/cli/engines/size_setting.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <optional>

#include "core/base/check.h"

namespace gpuadmit::cli {
namespace {

// SGLang's share covers weights and KV cache. Activations and CUDA graphs come on top.
Bytes static_part(Bytes granted) {
  return granted - std::max(granted / 5, std::min(2 * kGiB, granted / 2));
}

double largest_share(SizeSetting kind, const std::vector<GrantedGpu>& gpus) {
  double share = 1;
  for (const GrantedGpu& gpu : gpus) {
    const bool of_free = kind == SizeSetting::kShareOfFree;
    const Bytes neighbours =
        kind == SizeSetting::kShareWithNeighbours ? saturating_sub(gpu.visible, gpu.free) : 0;
    const Bytes part = of_free ? static_part(gpu.granted) : saturating_add(gpu.granted, neighbours);
    const Bytes whole = std::max<Bytes>(1, of_free ? gpu.free : gpu.visible);
    share = std::min({share, static_cast<double>(part) / static_cast<double>(whole), gpu.ceiling});
  }
  return share;
}

Bytes mib_to_leave(const GrantedGpu& gpu) {
  return (saturating_sub(gpu.free, gpu.granted) + kMiB - 1) / kMiB;
}

// For an engine that takes one figure for all its GPUs.
Bytes bytes_to_leave(const std::vector<GrantedGpu>& gpus) {
  Bytes most = 0;
  for (const GrantedGpu& gpu : gpus) {
    most = std::max(most, saturating_sub(gpu.free, gpu.granted));
  }
  return most;
}

std::optional<double> parse_number(const std::string& text) {
  char* end = nullptr;
  const double number = std::strtod(text.c_str(), &end);
  return text.empty() || *end != '\0' || std::isnan(number) ? std::nullopt : std::optional(number);
}

// Rounded down to four places, or to as many more as it takes to stay above 0.
std::string format_share(double share) {
  constexpr double kRoundingNoise = 1e-9;
  std::size_t places = 4;
  double scaled = share * 1e4;
  for (; scaled < 1 && places < 15; ++places) {
    scaled *= 10;
  }
  std::string digits = cat(static_cast<Bytes>(scaled + kRoundingNoise));
  if (digits.size() > places) {
    return "1";
  }
  digits.insert(0, places - digits.size(), '0');
  return "0." + digits.substr(0, digits.find_last_not_of('0') + 1);
}

bool leaves_enough(SizeSetting kind, const std::vector<GrantedGpu>& gpus,
                   const std::string& value) {
  if (kind == SizeSetting::kBytesToLeave) {
    return parse_integer<Bytes>(value) >= bytes_to_leave(gpus);
  }
  if (kind == SizeSetting::kGibToLeave) {
    return parse_number(value) >= static_cast<double>(bytes_to_leave(gpus)) / kGiB;
  }
  // llama.cpp takes one figure for all GPUs, or one for each.
  const std::vector<std::string_view> figures = split(value, ",/");
  for (std::size_t i = 0; i < gpus.size(); ++i) {
    const std::size_t own = figures.size() == 1 ? 0 : i;
    if (own >= figures.size() || parse_integer<Bytes>(figures[own]) < mib_to_leave(gpus[i])) {
      return false;
    }
  }
  return true;
}

}  // namespace

std::string setting_value(SizeSetting kind, const std::vector<GrantedGpu>& gpus) {
  if (is_share(kind)) {
    return format_share(largest_share(kind, gpus));
  }
  if (kind == SizeSetting::kBytesToLeave) {
    return cat(bytes_to_leave(gpus));
  }
  if (kind == SizeSetting::kGibToLeave) {
    const Bytes hundredths = (bytes_to_leave(gpus) * 100 + kGiB - 1) / kGiB;
    return cat(hundredths / 100, ".", hundredths / 10 % 10, hundredths % 10);
  }
  std::vector<std::string> figures;
  figures.reserve(gpus.size());
  for (const GrantedGpu& gpu : gpus) {
    figures.push_back(cat(mib_to_leave(gpu)));
  }
  return join(figures, ",");
}

Status check_setting(SizeSetting kind, const std::vector<GrantedGpu>& gpus,
                     const std::string& origin, const std::string& value) {
  if (is_share(kind) && parse_number(value).value_or(0) <= 0) {
    return invalid(origin, " ", quote(value), " is not a fraction above 0");
  }
  if (is_share(kind) ? parse_number(value) <= largest_share(kind, gpus)
                     : leaves_enough(kind, gpus, value)) {
    return Done{};
  }
  return invalid(origin, " ", printable(value), " would exceed the grant of ",
                 format_size(gpus.front().granted), "; the ",
                 is_share(kind) ? "largest" : "smallest", " value allowed is ",
                 setting_value(kind, gpus), ". Leave it out, raise --mem, or use --enforce");
}

}  // namespace gpuadmit::cli
