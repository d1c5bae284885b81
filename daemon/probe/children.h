// Starts probe children, hears from them, and reaps them.
#pragma once

#include <functional>
#include <map>
#include <memory>

#include "daemon/base/loop.h"
#include "daemon/probe/wire.h"
#include "os/spawn.h"

namespace gpuadmit::probe {

using Environment = decltype(os::Command::environment);

class Children {
 public:
  // Destroying it kills the child, which is reaped whenever the driver lets it go.
  class Child {
   public:
    ~Child();
    void send(const std::vector<Command>& commands) const { send_messages<Command>(fd_, commands); }

   private:
    friend Children;
    Children* children_ = nullptr;
    pid_t pid_ = 0;
    int fd_ = -1;
    Inbox inbox_;
    std::unique_ptr<daemon::Loop::Watch> watch_;
  };

  // A listener is given each report, and null once the child has gone. It may destroy the child.
  using Listener = std::function<void(const Report*)>;

  Children(daemon::Loop& loop, Environment environment)
      : loop_(loop), environment_(std::move(environment)) {}

  // CUDA is shown only `visible`, or everything if that is empty.
  Result<std::shared_ptr<Child>> start(std::string_view kind, Listener listener,
                                       const std::string& visible = "");
  // The children that have not been reaped, each of which may still have a GPU open.
  [[nodiscard]] std::vector<pid_t> alive() const;

 private:
  void reap();

  daemon::Loop& loop_;
  Environment environment_;
  std::map<pid_t, std::unique_ptr<daemon::Loop::Watch>> exits_;  // null without pidfds
  std::unique_ptr<daemon::Loop::Timer> next_reaping_ = loop_.timer([this] { reap(); });
};

}  // namespace gpuadmit::probe
