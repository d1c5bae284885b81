// A GPU's compute capability, and how people write it.
#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <string_view>

#include "../base/result.h"

namespace gpuadmit {

struct Capability {
  std::uint32_t major = 0;
  std::uint32_t minor = 0;
  friend auto operator<=>(const Capability&, const Capability&) = default;
};

// "9.0" or "9".
Result<Capability> parse_capability(std::string_view text);
std::string format_capability(Capability capability);

}  // namespace gpuadmit
