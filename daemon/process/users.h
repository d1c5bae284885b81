// Users and groups by name and number.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace gpuadmit::daemon {

// Printable, and the number where there is no name. A lookup may go to a directory server that
// hangs, so names are remembered, and the number stands in for one that is slow to come.
std::string user_name(std::uint32_t uid);
// As the user database has them. It may be slow.
std::vector<std::uint32_t> groups_of(std::uint32_t uid);
// Each takes a name or a number.
std::optional<std::uint32_t> find_user(const std::string& name);
std::optional<std::uint32_t> find_group(const std::string& name);

}  // namespace gpuadmit::daemon
