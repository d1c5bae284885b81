#include "core/device/capability.h"

#include "core/base/check.h"

namespace gpuadmit {

Result<Capability> parse_capability(std::string_view text) {
  const std::string_view number = trim(text);
  const std::size_t point = number.find('.');
  const auto major = parse_integer<std::uint32_t>(number.substr(0, point));
  const auto minor = parse_integer<std::uint32_t>(
      point == std::string_view::npos ? "0" : number.substr(point + 1));
  // "90" is how compilers spell 9.0, and no GPU is near capability 30.
  if (!major || !minor || *major == 0 || *major >= 30 || *minor > 99) {
    return invalid(quote(text), " is not a compute capability; write it like 9.0 or 12.1");
  }
  return Capability{*major, *minor};
}

std::string format_capability(Capability capability) {
  return cat(capability.major, ".", capability.minor);
}

}  // namespace gpuadmit
