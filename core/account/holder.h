// Who has, or asks for, bytes on a device.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/base/process.h"
#include "core/base/units.h"

namespace gpuadmit::core {

// A process with its descendants.
struct ProcessTree {
  ProcessId root;
  friend auto operator<=>(const ProcessTree&, const ProcessTree&) = default;
};

// A grant that has only a lease, or that lingers, is a holder by itself.
struct Lease {
  std::uint64_t grant = 0;
  friend auto operator<=>(const Lease&, const Lease&) = default;
};

// What a holder's ended grants left behind, kept apart once that holder has a grant again.
struct Remains {
  std::uint64_t number = 0;
  friend auto operator<=>(const Remains&, const Remains&) = default;
};

// The processes of a cgroup and of those below it, unless a process tree or a deeper cgroup holds.
struct Cgroup {
  std::string name;  // as in GpuProcess::cgroups
  friend auto operator<=>(const Cgroup&, const Cgroup&) = default;
};

using Holder = std::variant<ProcessTree, Lease, Remains, Cgroup>;

// Pid 0, which no process has, where the holder is not a process tree.
inline ProcessId root_of(const Holder& holder) {
  const auto* tree = std::get_if<ProcessTree>(&holder);
  return tree == nullptr ? ProcessId{} : tree->root;
}

struct HolderHash {
  std::size_t operator()(const Holder& holder) const {
    if (const auto* cgroup = std::get_if<Cgroup>(&holder)) {
      return std::hash<std::string>()(cgroup->name);
    }
    const auto* lease = std::get_if<Lease>(&holder);
    return lease == nullptr ? root_of(holder).pid : lease->grant;
  }
};

// Who asks for more bytes, and the contexts that come with them.
struct Claim {
  Holder holder;
  std::uint32_t processes = 0;
  bool adopt = false;
  std::optional<Lease> replaces;  // a lingering grant, which has no process to use its bytes
  std::vector<std::string> more_cgroups;  // those of its pods
};

// Bytes of one holder, and the contexts that were declared with them.
struct Share {
  Holder holder;
  Bytes bytes = 0;
  std::uint64_t processes = 0;
};

}  // namespace gpuadmit::core
