// The names by which a grant can hold a process's cgroups.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace gpuadmit::core {

// Lower-case hex digits and dashes: a UUID, or a static pod's hash.
bool is_pod_uid(std::string_view text);
// A pod's cgroup has a path that depends on the kubelet's settings, the pod's class and the cgroup
// namespace of whoever looks. So it has this name as well.
std::string cgroup_of_pod(std::string_view uid);

// From the text of /proc/PID/cgroup: its cgroups in every hierarchy and those above them, deepest
// first, without the root.
std::vector<std::string> cgroups_in(std::string_view text);

}  // namespace gpuadmit::core
