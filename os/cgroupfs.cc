#include "os/cgroupfs.h"

#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "core/base/cgroups.h"
#include "core/base/check.h"
#include "os/files.h"

namespace gpuadmit::os {
namespace {

// v2 is mounted here itself. Otherwise each hierarchy has a folder here, and v2 may be one of them.
const char* const kRoot = "/sys/fs/cgroup";

bool has_type(const std::string& folder, long type) {
  struct statfs about {};
  return statfs(folder.c_str(), &about) == 0 && about.f_type == type;
}

Result<std::vector<std::string>> hierarchies() {
  if (has_type(kRoot, CGROUP2_SUPER_MAGIC)) {
    return std::vector<std::string>{kRoot};
  }
  GPUADMIT_ASSIGN(const std::vector<std::string> names, list_directory(kRoot));
  std::vector<std::string> found;
  for (const long type : {CGROUP2_SUPER_MAGIC, CGROUP_SUPER_MAGIC}) {
    for (const std::string& name : names) {
      if (std::string folder = cat(kRoot, "/", name); has_type(folder, type)) {
        found.push_back(std::move(folder));
      }
    }
  }
  if (found.empty()) {
    return failure(ErrorCode::kFailedPrecondition, "the daemon sees no cgroups in ", kRoot);
  }
  return found;
}

}  // namespace

Result<std::string> cgroup_path(std::string_view text) {
  std::string path;
  bool is_plain = text.starts_with('/');
  for (const std::string_view folder : split(text, "/")) {
    is_plain = is_plain && folder != "." && folder != ".." && printable(folder) == folder;
    path += cat("/", folder);
  }
  if (!is_plain) {
    return invalid(quote(text), " is not a whole path, such as /system.slice/ollama.service");
  }
  GPUADMIT_ASSIGN(const std::vector<std::string> mounts, hierarchies());
  for (const std::string& mount : mounts) {
    if ((path + "/").starts_with(mount + "/")) {
      path.erase(0, mount.size());
      break;
    }
  }
  if (path.empty() || path == kRoot) {
    return invalid(quote(text), " is the root, which has every process; name a cgroup below it");
  }
  if (path.starts_with(cat(kRoot, "/"))) {
    return invalid(quote(text), " lies in no hierarchy, such as ", mounts.front());
  }
  return path;
}

Result<std::vector<CgroupFolder>> cgroup_folders(const std::string& path) {
  // From within a cgroup namespace, whatever is outside it has a path that starts so.
  if (const auto first = read_file("/proc/1/cgroup");
      first && first->find(":/..") != std::string::npos) {
    return failure(
        ErrorCode::kFailedPrecondition,
        "the daemon has a cgroup namespace of its own, and cannot see the host's cgroups; "
        "run it on the host, as the chart's daemon.inPod=false expects");
  }
  GPUADMIT_ASSIGN(const std::vector<std::string> mounts, hierarchies());
  std::vector<CgroupFolder> folders;
  for (const std::string& mount : mounts) {
    // The slash makes a file an error.
    if (struct stat about{}; stat(cat(mount, path, "/").c_str(), &about) == 0) {
      folders.push_back({about.st_ino, about.st_uid});
    } else if (const int number = errno; number != ENOENT) {
      return invalid(system_error(quote(mount + path), number).message);
    }
  }
  return folders;
}

std::vector<std::string> read_cgroups(std::uint32_t pid) {
  const Result<std::string> text = read_file(cat("/proc/", pid, "/cgroup"));
  return core::cgroups_in(text ? *text : "");
}

}  // namespace gpuadmit::os
