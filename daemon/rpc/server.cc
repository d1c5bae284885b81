#include "daemon/rpc/server.h"

#include <grpcpp/alarm.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/server_posix.h>

#include <future>

#include "daemon/coordinator/coordinator.h"
#include "daemon/rpc/connections.h"
#include "daemon/rpc/health_service.h"
#include "daemon/rpc/history_reader.h"
#include "gpuadmit/v1/admission.grpc.pb.h"
#include "gpuadmit/v1/devices.grpc.pb.h"

namespace gpuadmit::daemon {
namespace {

// Reflection is gRPC's own synchronous service, and each of its streams takes a thread.
constexpr int kMostReflectionThreads = 32;
constexpr Duration kStopTimeout{500};

struct WatchGrantCall : StreamCall<v1::WatchGrantRequest, v1::WatchGrantResponse> {
  using StreamCall::StreamCall;

  void push(const v1::Grant& grant) override {
    v1::WatchGrantResponse message;
    *message.mutable_grant() = grant;
    send(std::move(message));
  }
};

}  // namespace

struct Server::Impl : Loop::Source {
  Impl(Coordinator& owner, const std::string& state_dir);
  ~Impl() override {
    server->Shutdown();
    queue->Shutdown();
    Completion::run_all(*queue);
  }

  bool take_event(bool wait) override { return Completion::run_next(*queue, wait); }

  void wake() override {
    const auto alarm = std::make_shared<grpc::Alarm>();
    alarm->Set(queue.get(), gpr_inf_past(GPR_CLOCK_MONOTONIC),
               new Completion([alarm](bool /*ok*/) {}));
  }

  // Waits for the method's next call, finds out who makes it, and gives it to `begin`.
  template <class CallType, class Service, class Method, class Begin>
  void await_call(Service& service, Method method, Begin begin) {
    const auto rpc = std::make_shared<typename CallType::State>();
    auto* const ended = new Completion([rpc](bool /*ok*/) {
      rpc->cancelled = rpc->context.IsCancelled();
      std::exchange(rpc->on_end, nullptr)();
    });
    auto* const arrived = new Completion([=, this, &service](bool ok) {
      if (!ok) {
        delete ended;  // The server has stopped, and a call that never began never ends.
        return;
      }
      if (const auto caller = connections.caller(rpc->context.peer())) {
        begin(std::make_shared<CallType>(*caller, rpc));
      } else {
        std::make_shared<CallType>(nullptr, rpc)->finish(caller.error());
      }
      await_call<CallType>(service, method, begin);
    });
    rpc->context.AsyncNotifyWhenDone(ended);
    (service.*method)(&rpc->context, &rpc->request, &rpc->writer, queue.get(), queue.get(),
                      arrived);
  }

  // A handler that returns a Status runs on the coordinator's loop.
  template <class Service, class Method, class Part, class In, class Out>
  void route(Service& service, Method method, Part& part,
             Status (Part::*handler)(const In&, Out&, const CallPtr&)) {
    await_call<UnaryCall<In, Out>>(service, method, [=, this, &part](const auto& call) {
      call->rpc->on_end = [this, call] { pass_on_cancellation(call); };
      coordinator.serve(call, [=, &part](const CallPtr& same) {
        return (part.*handler)(call->rpc->request, call->response, same);
      });
    });
  }

  // One that returns nothing needs no state, and finishes the call itself.
  template <class Service, class Method, class Part, class In, class Out>
  void route(Service& service, Method method, Part& part,
             void (Part::*handler)(const In&, Out&, const CallPtr&)) {
    await_call<UnaryCall<In, Out>>(service, method, [=, &part](const auto& call) {
      (part.*handler)(call->rpc->request, call->response, call);
    });
  }

  void watch_grant(const std::shared_ptr<WatchGrantCall>& call) {
    if (const Status counted =
            watchers.take(call->caller(), coordinator.settings().read()->watchers);
        !counted) {
      call->finish(counted);
      return;
    }
    call->rpc->on_end = [this, call] {
      watchers.give_back(call->caller());
      pass_on_cancellation(call);
    };
    coordinator.serve(call, [this, call](const CallPtr& same) {
      return coordinator.admission().watch(call->rpc->request, same);
    });
  }

  void pass_on_cancellation(const CallPtr& call) {
    if (call->cancelled()) {
      coordinator.cancel(call);
    }
  }

  Coordinator& coordinator;
  Connections connections;
  UsageLimit watchers{"watchers"};
  HistoryReader history;
  v1::Admission::AsyncService admission;
  v1::Devices::AsyncService devices;
  HealthService health{{"", v1::Admission::service_full_name(), v1::Devices::service_full_name()}};
  std::unique_ptr<grpc::ServerCompletionQueue> queue;
  std::unique_ptr<grpc::Server> server;
};

Server::Impl::Impl(Coordinator& owner, const std::string& state_dir)
    : coordinator(owner),
      connections(owner.settings()),
      history(state_dir, owner.records(),
              [&owner](usage::Recorder::Then then) { owner.store_usage(std::move(then)); }) {
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  configure_transport(builder);
  builder.RegisterService(&admission).RegisterService(&devices).RegisterService(&health);
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kMostReflectionThreads));
  queue = builder.AddCompletionQueue();
  server = builder.BuildAndStart();

  using AdmissionApi = v1::Admission::AsyncService;
  route(admission, &AdmissionApi::RequestAcquire, owner.admission(), &Admission::acquire);
  route(admission, &AdmissionApi::RequestRelease, owner.admission(), &Admission::release);
  route(admission, &AdmissionApi::RequestRenew, owner.admission(), &Admission::renew);
  route(admission, &AdmissionApi::RequestResize, owner.admission(), &Admission::resize);
  route(admission, &AdmissionApi::RequestMarkReady, owner.admission(), &Admission::mark_ready);
  route(admission, &AdmissionApi::RequestReportLimit, owner.admission(), &Admission::report_limit);
  route(admission, &AdmissionApi::RequestSetPods, owner.admission(), &Admission::set_pods);
  route(admission, &AdmissionApi::RequestSetIdle, owner.admission(), &Admission::set_idle);
  route(admission, &AdmissionApi::RequestRecallGrant, owner.admission(), &Admission::recall);
  route(admission, &AdmissionApi::RequestCancelWaiter, owner.admission(), &Admission::cancel);
  await_call<WatchGrantCall>(admission, &AdmissionApi::RequestWatchGrant,
                             [this](const auto& call) { watch_grant(call); });
  using DevicesApi = v1::Devices::AsyncService;
  route(devices, &DevicesApi::RequestListRecords, history, &HistoryReader::list_records);
  route(devices, &DevicesApi::RequestListEvents, history, &HistoryReader::list_events);
  route(devices, &DevicesApi::RequestGetUsage, history, &HistoryReader::get_usage);
  route(devices, &DevicesApi::RequestGetStatus, owner.reports(), &Reports::get_status);
  route(devices, &DevicesApi::RequestListGrants, owner.reports(), &Reports::list_grants);
  route(devices, &DevicesApi::RequestDrain, owner.maintenance(), &Maintenance::drain);
  route(devices, &DevicesApi::RequestResume, owner.maintenance(), &Maintenance::resume);
  route(devices, &DevicesApi::RequestDetach, owner.maintenance(), &Maintenance::detach);
  route(devices, &DevicesApi::RequestAttach, owner.maintenance(), &Maintenance::attach);
  route(devices, &DevicesApi::RequestReload, owner.reloader(), &Reloader::reload);
  route(health, &HealthService::RequestCheck, health, &HealthService::check);
  await_call<HealthService::WatchCall>(health, &HealthService::RequestWatch,
                                       [this](const auto& call) { health.watch(call); });
}

Server::Server(Coordinator& coordinator, const std::string& state_dir)
    : impl_(std::make_unique<Impl>(coordinator, state_dir)) {}

Server::~Server() = default;

Loop::Source& Server::events() { return *impl_; }

void Server::start(os::Fd listener) {
  impl_->connections.start(std::move(listener), [&server = *impl_->server](int fd) {
    grpc::AddInsecureChannelFromFd(&server, fd);
  });
}

void Server::stop() {
  impl_->connections.stop_accepting();
  impl_->health.stop_serving();
  auto stopped = std::async(std::launch::async, [this] {
    impl_->server->Shutdown(std::chrono::system_clock::now() + kStopTimeout);
  });
  // Even past its deadline, gRPC waits for a write to a client that has stopped reading.
  if (stopped.wait_for(kStopTimeout) != std::future_status::ready) {
    impl_->connections.hang_up();
  }
  stopped.get();
}

}  // namespace gpuadmit::daemon
