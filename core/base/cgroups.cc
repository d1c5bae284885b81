#include "core/base/cgroups.h"

#include <algorithm>
#include <set>

#include "core/base/text.h"

namespace gpuadmit::core {
namespace {

// The kubelet writes "podUID", or under systemd "kubepods-CLASS-podUID.slice" with underscores for
// the UID's dashes. Empty for any other folder.
std::string pod_of(std::string_view folder) {
  if (const std::size_t suffix = folder.find(".slice"); suffix != std::string_view::npos) {
    folder = folder.substr(0, suffix);
    folder.remove_prefix(folder.rfind('-') + 1);
  }
  std::string uid(folder.starts_with("pod") ? folder.substr(3) : "");
  std::ranges::replace(uid, '_', '-');
  return is_pod_uid(uid) ? uid : "";
}

}  // namespace

bool is_pod_uid(std::string_view text) {
  return text.size() >= 32 && text.size() <= 36 &&
         text.find_first_not_of("0123456789abcdef-") == std::string_view::npos;
}

std::string cgroup_of_pod(std::string_view uid) { return cat("pod:", uid); }

std::vector<std::string> cgroups_in(std::string_view text) {
  std::set<std::pair<int, std::string>> by_depth;
  for (const std::string_view line : split(text, "\n")) {
    const std::size_t start = line.find(":/");
    std::string path;
    int rank = 0;
    for (const std::string_view folder :
         split(start == std::string_view::npos ? "" : line.substr(start + 1), "/")) {
      path += cat("/", folder);
      by_depth.emplace(--rank, path);
      if (const std::string pod = pod_of(folder); !pod.empty()) {
        by_depth.emplace(rank, cgroup_of_pod(pod));
      }
    }
  }
  std::vector<std::string> names;
  for (const auto& [rank, name] : by_depth) {
    if (std::ranges::find(names, name) == names.end()) {
      names.push_back(name);
    }
  }
  return names;
}

}  // namespace gpuadmit::core
