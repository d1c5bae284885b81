// The gRPC server: both services, health and reflection, on connections that it is handed. One
// thread takes the calls from gRPC, and posts those that need the state to the coordinator.
#pragma once

#include <memory>
#include <string>

#include "os/files.h"

namespace gpuadmit::daemon {

class Coordinator;
struct Settings;

class Server {
 public:
  Server(Coordinator& coordinator, const Settings& settings, const std::string& state_dir);
  ~Server();

  void start(os::Fd listener);
  // Waits a short while for the calls under way, so it may not run on the coordinator's loop.
  void stop();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace gpuadmit::daemon
