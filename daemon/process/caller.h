// Who is on the other end of a connection, by the kernel's word, and what they may do.
#pragma once

#include <optional>
#include <string>

#include "core/grants/grant.h"
#include "os/procfs.h"

namespace gpuadmit::daemon {

struct Caller {
  core::Owner owner;
  bool admin = false;
  // The process that connected. Nothing where the daemon cannot see it.
  std::optional<os::ProcessStat> process;

  [[nodiscard]] Status require_admin(std::string_view action) const;
  [[nodiscard]] Status may_change(const core::Grant& grant) const;
  // The process that the caller knows as `pid`, if the caller may bind a grant to it.
  [[nodiscard]] Result<os::ProcessStat> bindable(std::uint32_t pid) const;
};

Result<Caller> identify_peer(int socket, std::optional<std::uint32_t> admin_gid);

}  // namespace gpuadmit::daemon
