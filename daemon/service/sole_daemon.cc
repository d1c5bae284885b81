#include "daemon/service/sole_daemon.h"

#include "core/base/check.h"
#include "os/paths.h"

namespace gpuadmit::daemon {

Status decline_beside_system_daemon() {
  if (os::has_system_daemon()) {
    return failure(ErrorCode::kFailedPrecondition, "--user: this host has a system daemon, at ",
                   os::kDefaultSocket, ", and two daemons would each grant the same memory. ",
                   "`gpuadmit` uses that one");
  }
  return Done{};
}

Result<os::Fd> become_sole_daemon(const Options& options) {
  GPUADMIT_TRY(decline_beside_system_daemon());
  if (const std::string runtime = os::parent_of(os::parent_of(options.socket));
      options.socket == os::user_socket() && !os::is_directory(runtime)) {
    return invalid("--user: there is no folder ", printable(runtime),
                   "; log in through systemd, set XDG_RUNTIME_DIR, or give --socket");
  }
  if (options.machine) {
    return os::Fd();
  }
  Result<os::Fd> name = os::listen_on_abstract("gpuadmitd-user");
  if (!name) {
    return failure(ErrorCode::kFailedPrecondition,
                   "--user: another `gpuadmitd --user` runs on this host, and two daemons would ",
                   "each grant the same memory. Users who share GPUs need the system daemon");
  }
  return name;
}

}  // namespace gpuadmit::daemon
