// The gRPC server: both services, health and reflection, on connections that it is handed.
#pragma once

#include <memory>
#include <string>

#include "os/files.h"

namespace gpuadmit::daemon {

class Engine;
struct Settings;

class Server {
 public:
  Server(Engine& engine, const Settings& settings, const std::string& state_dir);
  ~Server();

  void start(os::Fd listener);
  // Waits a short while for the calls under way, so it may not run on the engine's loop.
  void stop();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace gpuadmit::daemon
