// Where the library belongs in LD_PRELOAD.
#pragma once

#include <algorithm>
#include <string_view>

namespace gpuadmit::limit {

inline constexpr const char* kLibraryName = "libgpuadmit-limit.so";

// The offset of the entry that has this name, or else the list's end.
inline std::size_t entry_with(std::string_view list, std::string_view name) {
  const std::size_t found = list.find(name);
  return found == std::string_view::npos ? list.size() : list.find_last_of(": ", found) + 1;
}

// After the user's own libraries, which then reach the driver through ours, but before the driver.
inline std::size_t place_in(std::string_view list) {
  return std::min(entry_with(list, "libcuda.so"), entry_with(list, "libnvidia-ml.so"));
}

}  // namespace gpuadmit::limit
