// Keeps `gpuadmitd --user` from granting the bytes that another daemon grants too.
#pragma once

#include "daemon/service/options.h"
#include "os/files.h"

namespace gpuadmit::daemon {

Status decline_beside_system_daemon();
// Before it makes its socket. No other user's daemon starts for as long as the descriptor lives.
Result<os::Fd> become_sole_daemon(const Options& options);

}  // namespace gpuadmit::daemon
