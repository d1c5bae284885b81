#include "daemon/rpc/server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_posix.h>

#include <future>
#include <thread>

#include "daemon/coordinator/coordinator.h"
#include "daemon/rpc/archive.h"
#include "daemon/rpc/connections.h"
#include "daemon/rpc/libraries.h"
#include "daemon/rpc/reactors.h"
#include "gpuadmit/v1/admission.grpc.pb.h"
#include "gpuadmit/v1/devices.grpc.pb.h"

namespace gpuadmit::daemon {
namespace {

constexpr int kLargestRequest = 64 * kKiB;
constexpr int kMostCallsPerConnection = 4096;
// Reflection is gRPC's own synchronous service, and each of its streams takes a thread.
constexpr int kMostReflectionThreads = 32;
constexpr Duration kStopPatience{500};

// Finds out who calls, and hands the call on.
struct Gateway {
  Coordinator& coordinator;
  Connections connections;
  Tally watchers;
  Archive archive;

  // `begin` is given the call, unless it has been turned away.
  template <class Kind, class Begin>
  Kind* open(grpc::CallbackServerContext* context, Begin begin) {
    const auto caller = connections.caller(context->peer());
    const auto call = std::make_shared<Kind>(caller ? *caller : nullptr, *context);
    call->self = call;
    if (!caller) {
      call->finish(caller.error());
    } else if (context->IsCancelled()) {
      call->finish(Error{ErrorCode::kCancelled});
    } else {
      begin(call);
    }
    return call.get();
  }

  template <class Kind>
  void to_coordinator(const std::shared_ptr<Kind>& call,
                      std::function<Status(const CallPtr&)>&& handler) {
    call->tell_cancelled = [this](CallPtr cancelled) { coordinator.cancel(std::move(cancelled)); };
    coordinator.serve(call, std::move(handler));
  }

  template <class Part, class In, class Out>
  UnaryCall* unary(grpc::CallbackServerContext* context, const In* in, Out* out, Part& part,
                   Status (Part::*handler)(const In&, Out&, const CallPtr&)) {
    return open<UnaryCall>(context, [&](const auto& call) {
      to_coordinator(call,
                     [=, &part](const CallPtr& same) { return (part.*handler)(*in, *out, same); });
    });
  }

  template <class In, class Out>
  UnaryCall* unary(grpc::CallbackServerContext* context, const In* in, Out* out, Archive& part,
                   void (Archive::*handler)(const In&, Out&, const CallPtr&)) {
    return open<UnaryCall>(context, [&](const auto& call) { (part.*handler)(*in, *out, call); });
  }

  WatchCall* watch(grpc::CallbackServerContext* context, const v1::WatchGrantRequest* in) {
    return open<WatchCall>(context, [&](const auto& call) {
      if (const Status counted = watchers.take(call->caller()); !counted) {
        call->finish(counted);
        return;
      }
      call->tell_done = [this, &caller = call->caller()] { watchers.give_back(caller); };
      to_coordinator(call, [this, in](const CallPtr& same) {
        return coordinator.admission().watch(*in, same);
      });
    });
  }
};

#define GPUADMIT_UNARY(Method, part, handler)                                                \
  grpc::ServerUnaryReactor* Method(grpc::CallbackServerContext* context,                     \
                                   const v1::Method##Request* in, v1::Method##Response* out) \
      override {                                                                             \
    return gateway.unary(context, in, out, gateway.part, handler);                           \
  }

struct AdmissionService : v1::Admission::CallbackService {
  explicit AdmissionService(Gateway& shared) : gateway(shared) {}
  GPUADMIT_UNARY(Acquire, coordinator.admission(), &Admission::acquire)
  GPUADMIT_UNARY(Release, coordinator.admission(), &Admission::release)
  GPUADMIT_UNARY(Renew, coordinator.admission(), &Admission::renew)
  GPUADMIT_UNARY(Resize, coordinator.admission(), &Admission::resize)
  GPUADMIT_UNARY(MarkReady, coordinator.admission(), &Admission::mark_ready)
  grpc::ServerWriteReactor<v1::WatchGrantResponse>* WatchGrant(
      grpc::CallbackServerContext* context, const v1::WatchGrantRequest* in) override {
    return gateway.watch(context, in);
  }
  Gateway& gateway;
};

struct DevicesService : v1::Devices::CallbackService {
  explicit DevicesService(Gateway& shared) : gateway(shared) {}
  GPUADMIT_UNARY(ListRecords, archive, &Archive::list_records)
  GPUADMIT_UNARY(ListEvents, archive, &Archive::list_events)
  GPUADMIT_UNARY(GetStatus, coordinator.reports(), &Reports::get_status)
  GPUADMIT_UNARY(ListGrants, coordinator.reports(), &Reports::list_grants)
  GPUADMIT_UNARY(Drain, coordinator.maintenance(), &Maintenance::drain)
  GPUADMIT_UNARY(Resume, coordinator.maintenance(), &Maintenance::resume)
  GPUADMIT_UNARY(Detach, coordinator.maintenance(), &Maintenance::detach)
  GPUADMIT_UNARY(Attach, coordinator.maintenance(), &Maintenance::attach)
  Gateway& gateway;
};

}  // namespace

struct Server::Impl {
  Impl(Coordinator& coordinator, const Settings& settings, const std::string& state_dir)
      : gateway{coordinator, Connections(settings), Tally("watchers", settings.watchers),
                Archive(state_dir, coordinator.records())} {}

  Gateway gateway;
  AdmissionService admission{gateway};
  DevicesService devices{gateway};
  std::unique_ptr<grpc::Server> server;
  std::jthread waker;
};

Server::Server(Coordinator& coordinator, const Settings& settings, const std::string& state_dir)
    : impl_(std::make_unique<Impl>(coordinator, settings, state_dir)) {
  tame_libraries();
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  builder.RegisterService(&impl_->admission).RegisterService(&impl_->devices);
  builder.SetMaxReceiveMessageSize(kLargestRequest);
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kMostReflectionThreads));
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kMostCallsPerConnection);
  // A small compressed message can unpack to any size.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  // Neither helps on a Unix socket.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
  impl_->server = builder.BuildAndStart();
  for (const char* service :
       {v1::Admission::service_full_name(), v1::Devices::service_full_name()}) {
    impl_->server->GetHealthCheckService()->SetServingStatus(service, true);
  }
}

Server::~Server() = default;

void Server::start(os::Fd listener) {
  impl_->gateway.connections.start(std::move(listener), [this](int fd) {
    grpc::AddInsecureChannelFromFd(impl_->server.get(), fd);
  });
  impl_->waker = std::jthread(keep_awake);
}

void Server::stop() {
  impl_->waker = {};
  impl_->gateway.connections.stop();
  impl_->server->GetHealthCheckService()->Shutdown();
  const auto stopped = std::async(std::launch::async, [this] {
    impl_->server->Shutdown(std::chrono::system_clock::now() + kStopPatience);
  });
  // Even past its deadline, gRPC waits for a write to a client that has stopped reading.
  if (stopped.wait_for(kStopPatience) != std::future_status::ready) {
    impl_->gateway.connections.hang_up();
  }
}

}  // namespace gpuadmit::daemon
