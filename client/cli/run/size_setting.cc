#include "client/cli/run/size_setting.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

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
    const auto part = static_cast<double>(of_free ? static_part(gpu.granted) : gpu.granted);
    const auto whole = static_cast<double>(std::max<Bytes>(1, of_free ? gpu.free : gpu.visible));
    share = std::min({share, part / whole, gpu.ceiling});
  }
  return share;
}

Bytes mib_to_leave(const GrantedGpu& gpu) {
  return (saturating_sub(gpu.free, gpu.granted) + kMiB - 1) / kMiB;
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

// llama.cpp takes one figure for all GPUs, or one for each.
bool leaves_enough(const std::vector<GrantedGpu>& gpus, const std::string& value) {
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
  if (kind != SizeSetting::kMibToLeaveFree) {
    return format_share(largest_share(kind, gpus));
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
  const bool leaves_free = kind == SizeSetting::kMibToLeaveFree;
  if (leaves_free) {
    if (leaves_enough(gpus, value)) {
      return Done{};
    }
  } else {
    char* end = nullptr;
    const double share = std::strtod(value.c_str(), &end);
    if (value.empty() || *end != '\0' || std::isnan(share) || share <= 0) {
      return invalid(origin, " ", quote(value), " is not a fraction above 0");
    }
    if (share <= largest_share(kind, gpus)) {
      return Done{};
    }
  }
  return invalid(origin, " ", printable(value), " would exceed the grant of ",
                 format_size(gpus.front().granted), "; the ", leaves_free ? "smallest" : "largest",
                 " value allowed is ", setting_value(kind, gpus), ". Leave it out, or raise --mem");
}

}  // namespace gpuadmit::cli
