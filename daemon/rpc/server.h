// The gRPC server: both services, health and reflection, on connections that it is handed.
#pragma once

#include <memory>
#include <string>

#include "daemon/base/loop.h"
#include "os/files.h"

namespace gpuadmit::daemon {

class Coordinator;

class Server {
 public:
  Server(Coordinator& coordinator, const std::string& state_dir);
  ~Server();

  // The coordinator's loop must run on these. Its own thread then reads each call.
  Loop::Source& events();
  void start(os::Fd listener);
  // Waits a short while for the calls under way, so it may not run on the coordinator's loop.
  void stop();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace gpuadmit::daemon
