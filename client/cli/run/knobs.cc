#include "client/cli/run/knobs.h"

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

double largest_share(Knob knob, const std::vector<Room>& rooms) {
  double share = 1;
  for (const Room& room : rooms) {
    const bool of_free = knob == Knob::kShareOfFree;
    const auto part = static_cast<double>(of_free ? static_part(room.granted) : room.granted);
    const auto whole = static_cast<double>(std::max<Bytes>(1, of_free ? room.free : room.visible));
    share = std::min({share, part / whole, room.ceiling});
  }
  return share;
}

Bytes mib_to_leave(const Room& room) {
  return (saturating_sub(room.free, room.granted) + kMiB - 1) / kMiB;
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
bool leaves_enough(const std::vector<Room>& rooms, const std::string& value) {
  const std::vector<std::string_view> figures = split(value, ",/");
  for (std::size_t i = 0; i < rooms.size(); ++i) {
    const std::size_t own = figures.size() == 1 ? 0 : i;
    if (own >= figures.size() || parse_integer<Bytes>(figures[own]) < mib_to_leave(rooms[i])) {
      return false;
    }
  }
  return true;
}

}  // namespace

std::string knob_value(Knob knob, const std::vector<Room>& rooms) {
  if (knob != Knob::kMibToLeaveFree) {
    return format_share(largest_share(knob, rooms));
  }
  std::vector<std::string> figures;
  figures.reserve(rooms.size());
  for (const Room& room : rooms) {
    figures.push_back(cat(mib_to_leave(room)));
  }
  return join(figures, ",");
}

Status check_knob(Knob knob, const std::vector<Room>& rooms, const std::string& origin,
                  const std::string& value) {
  const bool leaves_free = knob == Knob::kMibToLeaveFree;
  if (leaves_free) {
    if (leaves_enough(rooms, value)) {
      return Done{};
    }
  } else {
    char* end = nullptr;
    const double share = std::strtod(value.c_str(), &end);
    if (value.empty() || *end != '\0' || std::isnan(share) || share <= 0) {
      return invalid(origin, " ", quote(value), " is not a fraction above 0");
    }
    if (share <= largest_share(knob, rooms)) {
      return Done{};
    }
  }
  return invalid(origin, " ", printable(value), " would exceed the grant of ",
                 format_size(rooms.front().granted), "; the ", leaves_free ? "smallest" : "largest",
                 " value allowed is ", knob_value(knob, rooms), ". Leave it out, or raise --mem");
}

}  // namespace gpuadmit::cli
