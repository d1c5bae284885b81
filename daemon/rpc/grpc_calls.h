// gRPC's asynchronous calls as the coordinator's. Any thread may answer one.
#pragma once

#include <grpcpp/support/async_stream.h>
#include <grpcpp/support/async_unary_call.h>

#include <atomic>
#include <mutex>

#include "daemon/coordinator/call.h"
#include "daemon/rpc/transport.h"
#include "proto/codes.h"

namespace gpuadmit::daemon {

inline grpc::Status to_grpc(const Status& status) {
  return status ? grpc::Status::OK
                : grpc::Status(status_code(status.error().code), status.error().message);
}

// What gRPC fills in when a call arrives.
template <class In, class Writer>
struct Rpc {
  grpc::ServerContext context;
  In request;
  Writer writer{&context};
  std::atomic<bool> cancelled{false};
  // Runs when the call has been answered or cancelled. Like every event, it may not touch the
  // state.
  std::function<void()> on_end = [] {};
};

template <class In, class Writer>
class GrpcCall : public Call {
 public:
  using State = Rpc<In, Writer>;

  GrpcCall(std::shared_ptr<const Caller> caller, std::shared_ptr<State> state)
      : Call(std::move(caller)), rpc(std::move(state)) {}
  [[nodiscard]] bool cancelled() const override { return rpc->cancelled; }

  const std::shared_ptr<State> rpc;
};

template <class In, class Out>
class UnaryCall : public GrpcCall<In, grpc::ServerAsyncResponseWriter<Out>> {
 public:
  using UnaryCall::GrpcCall::GrpcCall;

  void finish(const Status& status) override {
    this->rpc->writer.Finish(response, to_grpc(status),
                             new Completion([kept = this->rpc](bool /*ok*/) {}));
  }

  Out response;
};

// It holds at most one message beside the one being written, so a reader that stalls costs nothing.
template <class In, class Out>
class StreamCall : public GrpcCall<In, grpc::ServerAsyncWriter<Out>>,
                   public std::enable_shared_from_this<StreamCall<In, Out>> {
 public:
  using StreamCall::GrpcCall::GrpcCall;

  // Sends this message, or a later one in its place.
  void send(Out message) {
    const std::scoped_lock lock(mutex_);
    next_ = std::move(message);
    write_next();
  }
  void finish(const Status& status) override {
    const std::scoped_lock lock(mutex_);
    ending_ = to_grpc(status);
    write_next();
  }

 private:
  void write_next() {
    if (is_writing_ || (!next_ && !ending_)) {
      return;
    }
    is_writing_ = true;
    if (!next_) {
      this->rpc->writer.Finish(*ending_, new Completion([kept = this->rpc](bool /*ok*/) {}));
      return;
    }
    this->rpc->writer.Write(*std::exchange(next_, std::nullopt),
                            new Completion([self = this->shared_from_this()](bool /*ok*/) {
                              const std::scoped_lock lock(self->mutex_);
                              self->is_writing_ = false;
                              self->write_next();
                            }));
  }

  std::mutex mutex_;
  bool is_writing_ = false;
  std::optional<Out> next_;
  std::optional<grpc::Status> ending_;
};

}  // namespace gpuadmit::daemon
