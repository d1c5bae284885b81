// The small file that keeps generations from going backwards when the database is lost.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "core/base/result.h"

namespace gpuadmit::store {

struct Generations {
  std::uint64_t backend = 0;
  std::map<std::string, std::uint64_t> devices;
  friend bool operator==(const Generations&, const Generations&) = default;
};

Result<Generations> parse_generations(const std::string& file, std::string_view text);
std::string format_generations(const Generations& generations);

}  // namespace gpuadmit::store
