// Cgroups of both versions, by their paths as /proc/PID/cgroup writes them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/base/result.h"

namespace gpuadmit::os {

struct CgroupFolder {
  std::uint64_t inode = 0;
  std::uint32_t uid = 0;
};

// Takes such a path, or a folder in /sys/fs/cgroup.
Result<std::string> cgroup_path(std::string_view text);
// One for each hierarchy that has it, with v2's first.
Result<std::vector<CgroupFolder>> cgroup_folders(const std::string& path);
// As core::cgroups_in gives them. Empty where the process has gone.
std::vector<std::string> read_cgroups(std::uint32_t pid);

}  // namespace gpuadmit::os
