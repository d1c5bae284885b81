// A call that is owed an answer, as the coordinator sees it: without gRPC.
#pragma once

#include <functional>
#include <memory>

#include "daemon/base/loop.h"
#include "daemon/process/caller.h"

namespace gpuadmit::v1 {
class Grant;
}

namespace gpuadmit::daemon {

class Call {
 public:
  explicit Call(std::shared_ptr<const Caller> caller) : caller_(std::move(caller)) {}
  virtual ~Call() = default;

  [[nodiscard]] const Caller& caller() const { return *caller_; }
  [[nodiscard]] virtual bool cancelled() const = 0;
  // On a stream: sends this, or a later one in its place.
  virtual void push(const v1::Grant& /*grant*/) {}
  // Only the Outbox calls this.
  virtual void finish(const Status& status) = 0;

  const Instant began = now();
  // A handler that will answer later sets this, to be told if the caller goes away first.
  // Otherwise the call is answered when its handler returns.
  std::function<void()> on_cancel;
  bool answered = false;

 private:
  std::shared_ptr<const Caller> caller_;
};

using CallPtr = std::shared_ptr<Call>;

}  // namespace gpuadmit::daemon
