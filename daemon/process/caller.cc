#include "daemon/process/caller.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

#include "core/base/check.h"
#include "daemon/process/users.h"
#include "os/files.h"
#include "os/unix_socket.h"

namespace gpuadmit::daemon {
namespace {

std::vector<gid_t> groups_of_peer(int socket, gid_t primary) {
  socklen_t length = 0;
  getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, nullptr, &length);
  std::vector<gid_t> groups(length / sizeof(gid_t));
  if (!groups.empty() &&
      getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, groups.data(), &length) != 0) {
    groups.clear();
  }
  groups.push_back(primary);
  return groups;
}

std::size_t own_namespace_depth() {
  static const auto status = os::read_status(static_cast<std::uint32_t>(getpid()));
  return status ? status->pids.size() : 1;
}

Process describe_process(const os::ProcessStat& stat, const os::ProcessStatus& status) {
  return {
      stat,
      os::ancestors_of(stat),
      {status.real_uid, user_name(status.real_uid), status.pids.size() > own_namespace_depth()}};
}

}  // namespace

Result<Caller> identify_peer(int socket, std::optional<std::uint32_t> admin_gid) {
  GPUADMIT_ASSIGN(const ucred peer, os::peer_of(socket));
  // A process that cannot be seen counts as contained, so that hiding never makes an admin.
  Caller caller{.owner = {peer.uid, user_name(peer.uid), true, groups_of_peer(socket, peer.gid)}};
  const auto pid = static_cast<std::uint32_t>(peer.pid);
  const auto stat = os::read_stat(pid);
  const auto status = os::read_status(pid);
  if (!stat && stat.error().code == ErrorCode::kLimitReached) {
    return stat.error();
  }
  // The user is compared because the pid may have been reused while the connection waited.
  if (stat && status &&
      (peer.uid == 0 || peer.uid == status->uid || peer.uid == status->real_uid)) {
    caller.process = describe_process(*stat, *status);
    caller.owner.contained = caller.process->owner.contained;
  }
  caller.admin = caller.is_admin_under(admin_gid);
  return caller;
}

bool Caller::is_admin_under(std::optional<std::uint32_t> admin_gid) const {
  static const uid_t own_uid = geteuid();
  return !owner.contained && (owner.uid == 0 || owner.uid == own_uid ||
                              (admin_gid && std::ranges::count(owner.groups, *admin_gid) > 0));
}

Status Caller::require_admin(std::string_view action) const {
  if (admin) {
    return Done{};
  }
  return failure(ErrorCode::kPermissionDenied, "only an admin may ", action, ", and ", owner.user,
                 owner.contained ? " calls from another PID namespace"
                                 : " is not root, the daemon's user or in its admin_group");
}

Status Caller::may_change(const core::Grant& grant) const {
  return may_change("grant " + core::format_grant_id(grant.id), grant.request.owner);
}

Status Caller::may_change(const std::string& what, const core::Owner& theirs) const {
  if (admin || owner.may_act_for(theirs)) {
    return Done{};
  }
  return failure(ErrorCode::kPermissionDenied, what, " belongs to ", theirs.user,
                 theirs.uid == owner.uid ? " on the host" : "",
                 "; only its owner or an admin may change it");
}

Result<Process> Caller::bindable(std::uint32_t pid) const {
  if (!process) {
    return failure(ErrorCode::kFailedPrecondition, "pid: the daemon cannot see your processes");
  }
  const auto ours = owner.contained ? os::translate_pid(process->id.pid, pid) : pid;
  const auto stat = ours ? os::read_stat(*ours) : ours.error();
  const auto status = stat ? os::read_status(*ours) : stat.error();
  if (!status) {
    return status.error().code == ErrorCode::kNotFound ? invalid("pid: there is no process ", pid)
                                                       : status.error();
  }
  if (status->real_uid != owner.uid && status->uid != owner.uid) {
    GPUADMIT_TRY(require_admin(cat("bind a grant to a process of ", user_name(status->real_uid))));
  }
  return describe_process(*stat, *status);
}

}  // namespace gpuadmit::daemon
