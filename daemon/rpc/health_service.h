// gRPC's standard health service. The library's own starts threads that also read from the
// connections, and every call that one of them reads waits for one more thread switch.
#pragma once

#include <set>

#include "daemon/rpc/grpc_calls.h"
#include "daemon/rpc/health.grpc.pb.h"

namespace gpuadmit::daemon {

class HealthService : public grpc::health::v1::Health::AsyncService {
 public:
  using Request = grpc::health::v1::HealthCheckRequest;
  using Response = grpc::health::v1::HealthCheckResponse;
  using WatchCall = StreamCall<Request, Response>;

  explicit HealthService(std::set<std::string> services) : services_(std::move(services)) {}

  void check(const Request& in, Response& out, const CallPtr& call) {
    const std::scoped_lock lock(mutex_);
    out = answer(in);
    call->finish(services_.contains(in.service())
                     ? Status(Done{})
                     : failure(ErrorCode::kNotFound, "there is no service ", quote(in.service())));
  }

  void watch(const std::shared_ptr<WatchCall>& call) {
    const std::scoped_lock lock(mutex_);
    watchers_.insert(call);
    call->send(answer(call->rpc->request));
    call->rpc->on_end = [this, call] {
      const std::scoped_lock again(mutex_);
      watchers_.erase(call);
    };
  }

  void stop_serving() {
    const std::scoped_lock lock(mutex_);
    status_ = Response::NOT_SERVING;
    for (const auto& call : watchers_) {
      call->send(answer(call->rpc->request));
      call->finish(Done{});
    }
  }

 private:
  [[nodiscard]] Response answer(const Request& in) const {
    Response out;
    out.set_status(services_.contains(in.service()) ? status_ : Response::SERVICE_UNKNOWN);
    return out;
  }

  const std::set<std::string> services_;
  std::mutex mutex_;
  Response::ServingStatus status_ = Response::SERVING;
  std::set<std::shared_ptr<WatchCall>> watchers_;
};

}  // namespace gpuadmit::daemon
