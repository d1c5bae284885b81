// Who is on the other end of a connection, by the kernel's word, and what they may do.
#pragma once

#include <optional>
#include <string>

#include "core/grants/grant.h"
#include "os/procfs.h"

namespace gpuadmit::daemon {

// A process with all that /proc and the user database said of it when it was looked up.
struct Process : os::ProcessStat {
  std::vector<core::ProcessId> ancestors;  // parent first
  core::Owner owner;                       // by its real uid
};

struct Caller {
  core::Owner owner;
  bool admin = false;
  // The process that connected. Nothing where the daemon cannot see it.
  std::optional<Process> process;

  [[nodiscard]] Status require_admin(std::string_view action) const;
  [[nodiscard]] bool is_admin_under(std::optional<std::uint32_t> admin_gid) const;
  [[nodiscard]] Status may_change(const core::Grant& grant) const;
  // `what` is such as "waiter w3-17".
  [[nodiscard]] Status may_change(const std::string& what, const core::Owner& theirs) const;
  // The process that the caller knows as `pid`, if the caller may bind a grant to it. This can
  // scan all of /proc and ask a directory server, so it must not run on the ledger's thread.
  [[nodiscard]] Result<Process> bindable(std::uint32_t pid) const;
};

Result<Caller> identify_peer(int socket, std::optional<std::uint32_t> admin_gid);

}  // namespace gpuadmit::daemon
