// What the daemon and systemd tell each other. Outside systemd none of it does anything.
#pragma once

#include <optional>
#include <string>

#include "os/files.h"

namespace gpuadmit::daemon {

struct ActivatedSocket {
  os::Fd fd;
  std::string path;
};

// The listening socket that systemd passed, if it passed one.
Result<std::optional<ActivatedSocket>> take_activated_socket();
// Such as "READY=1". It never blocks.
void notify_systemd(const std::string& state);
// How often to send "WATCHDOG=1".
std::optional<Duration> watchdog_period();

}  // namespace gpuadmit::daemon
