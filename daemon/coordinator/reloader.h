// Reads the config again. A thread of its own does the reading, since a user's name may have to be
// looked up on a server.
#pragma once

#include "daemon/coordinator/device_registry.h"
#include "daemon/coordinator/outbox.h"

namespace gpuadmit::daemon {

class Reloader {
 public:
  // `apply` runs on the loop.
  Reloader(Loop& loop, const CurrentSettings& settings, DeviceRegistry& registry, EventLog& events,
           Outbox& outbox, std::function<void(Settings)> apply)
      : loop_(loop),
        settings_(settings),
        registry_(registry),
        events_(events),
        outbox_(outbox),
        apply_(std::move(apply)) {}

  ConfigSource source;
  // The last step that can fail, off the loop. If it does, it must have changed nothing.
  std::function<Status(const Settings&)> prepare;

  Status reload(const v1::ReloadRequest& in, v1::ReloadResponse& out, const CallPtr& call);
  // `on_done` runs on the loop.
  void start(const std::string& asker, std::function<void(const Status&)> on_done);

 private:
  void finish(const std::string& asker, Result<Settings> next);

  Loop& loop_;
  const CurrentSettings& settings_;
  DeviceRegistry& registry_;
  EventLog& events_;
  Outbox& outbox_;
  const std::function<void(Settings)> apply_;
  Loop worker_;
  LoopThread thread_{worker_};
};

}  // namespace gpuadmit::daemon
