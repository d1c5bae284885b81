// Tells systemd how a command's start is going, for a unit of Type=notify. Only the unit's main
// process is listened to, so the keeper sends its news through the wrapper.
#pragma once

#include <string>
#include <thread>

#include "core/base/units.h"
#include "os/files.h"

namespace gpuadmit::cli {

// The keeper's side. Its methods may be called from any thread, and do nothing without a channel.
class ServiceNotifier {
 public:
  explicit ServiceNotifier(os::Fd channel) : channel_(std::move(channel)) {}

  // Until ready(), systemd's start timeout is extended: without end while the command waits, and
  // for `at_most` once it starts.
  void waiting() const { send(kForever, "STATUS=Waiting for GPU memory"); }
  void starting(const std::string& grant_id, Duration at_most) const {
    send(at_most, "STATUS=Starting under grant " + grant_id);
  }
  void ready(const std::string& grant_id) const {
    send({}, "READY=1\nSTATUS=Running under grant " + grant_id);
  }

 private:
  void send(Duration extend_for, const std::string& state) const;

  os::Fd channel_;
};

// The wrapper's side, on a thread of its own. `channel` is the other end of a SOCK_SEQPACKET pair.
// Joining the thread passes on what has come by then, so that a short command is not missed.
std::jthread relay_to_systemd(int channel, const std::string& notify_socket);
// For a unit that is being stopped, whose TimeoutStopSec an extension would put off.
void stop_extending_timeout();

}  // namespace gpuadmit::cli
