// gRPC's callback reactors as the coordinator's calls. Each keeps itself alive until gRPC is done.
#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/server_callback.h>

#include "daemon/coordinator/call.h"
#include "gpuadmit/v1/admission.pb.h"
#include "proto/codes.h"

namespace gpuadmit::daemon {

inline grpc::Status to_grpc(const Status& status) {
  return status ? grpc::Status::OK
                : grpc::Status(status_code(status.error().code), status.error().message);
}

template <class Reactor>
class GrpcCall : public Call, public Reactor {
 public:
  GrpcCall(std::shared_ptr<const Caller> caller, grpc::CallbackServerContext& context)
      : Call(std::move(caller)), context_(context) {}

  CallPtr self;
  std::function<void(CallPtr)> tell_cancelled;
  std::function<void()> tell_done;

  [[nodiscard]] bool cancelled() const override { return context_.IsCancelled(); }

 private:
  void OnCancel() override {
    if (tell_cancelled) {
      tell_cancelled(self);
    }
  }
  void OnDone() override {
    if (tell_done) {
      tell_done();
    }
    const CallPtr last = std::move(self);
  }

  grpc::CallbackServerContext& context_;
};

class UnaryCall : public GrpcCall<grpc::ServerUnaryReactor> {
 public:
  using GrpcCall::GrpcCall;
  void finish(const Status& status) override { Finish(to_grpc(status)); }

  // As for gRPC's own default reactor. Otherwise each call wakes another thread just for OnDone.
  bool InternalInlineable() override { return true; }
};

// It holds at most one state beside the one being written, so a reader that stalls costs nothing.
class WatchCall : public GrpcCall<grpc::ServerWriteReactor<v1::WatchGrantResponse>> {
 public:
  using GrpcCall::GrpcCall;

  void push(const v1::Grant& grant) override {
    std::unique_lock lock(mutex_);
    next_ = grant;
    advance(lock);
  }
  void finish(const Status& status) override {
    std::unique_lock lock(mutex_);
    ending_ = to_grpc(status);
    advance(lock);
  }

 private:
  void OnWriteDone(bool /*ok*/) override {
    std::unique_lock lock(mutex_);
    writing_ = false;
    advance(lock);
  }

  void advance(std::unique_lock<std::mutex>& lock) {
    if (writing_ || (!next_ && !ending_)) {
      return;
    }
    writing_ = true;
    if (next_) {
      *message_.mutable_grant() = *std::exchange(next_, std::nullopt);
      lock.unlock();
      StartWrite(&message_);
    } else {
      const grpc::Status status = *ending_;
      lock.unlock();
      Finish(status);
    }
  }

  std::mutex mutex_;
  bool writing_ = false;
  v1::WatchGrantResponse message_;
  std::optional<v1::Grant> next_;
  std::optional<grpc::Status> ending_;
};

}  // namespace gpuadmit::daemon
