#include "client/kubernetes/kubelet_server.h"

#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "client/kubernetes/dra.grpc.pb.h"
#include "client/kubernetes/log.h"
#include "client/kubernetes/registration.grpc.pb.h"
#include "os/files.h"
#include "os/unix_socket.h"

namespace gpuadmit::kubernetes {
namespace {

namespace dra = k8s::io::kubelet::pkg::apis::dra::v1;
namespace registry = pluginregistration;

// The kubelet gives up after 45 s, and our answer should reach the pod's events.
Clock::time_point deadline_of(const grpc::ServerContext& context) {
  const auto left = context.deadline() - std::chrono::system_clock::now();
  return Clock::now() + std::min<Clock::duration>(left / 9 * 7, std::chrono::seconds(35));
}

class Server final : public dra::DRAPlugin::Service, public registry::Registration::Service {
 public:
  Server(const Options& options, Claims& claims, std::function<void()> on_registered)
      : options_(options), claims_(claims), on_registered_(std::move(on_registered)) {}
  ~Server() override {
    if (server_) {
      server_->Shutdown(std::chrono::system_clock::now() + std::chrono::seconds(1));
    }
  }

  Status start() {
    grpc::ServerBuilder builder;
    // The kubelet calls the endpoint as soon as it sees the socket for registration.
    for (const std::string& path : {endpoint(), registration()}) {
      GPUADMIT_TRY(os::check_socket_path(path));
      GPUADMIT_TRY(os::make_directories(os::parent_of(path)));
      builder.AddListeningPort("unix:" + path, grpc::InsecureServerCredentials());
    }
    builder.RegisterService(static_cast<dra::DRAPlugin::Service*>(this));
    builder.RegisterService(static_cast<registry::Registration::Service*>(this));
    server_ = builder.BuildAndStart();
    return server_ ? Status(Done{})
                   : invalid("cannot listen on ", endpoint(), " and ", registration());
  }

  grpc::Status GetInfo(grpc::ServerContext* /*context*/, const registry::InfoRequest* /*request*/,
                       registry::PluginInfo* info) override {
    info->set_type("DRAPlugin");
    info->set_name(kDriver);
    info->set_endpoint(endpoint());
    info->add_supported_versions("v1.DRAPlugin");
    return grpc::Status::OK;
  }

  grpc::Status NotifyRegistrationStatus(grpc::ServerContext* /*context*/,
                                        const registry::RegistrationStatus* status,
                                        registry::RegistrationStatusResponse* /*reply*/) override {
    if (status->plugin_registered()) {
      say("registered with the kubelet");
      on_registered_();
    } else {
      say("error: the kubelet does not take the plugin: ", status->error());
    }
    return grpc::Status::OK;
  }

  grpc::Status NodePrepareResources(grpc::ServerContext* context, const dra::Claims* request,
                                    dra::Prepared* reply) override {
    const Clock::time_point until = deadline_of(*context);
    for (const dra::Claims::Claim& claim : request->claims()) {
      dra::Prepared::Outcome& outcome = (*reply->mutable_claims())[claim.uid()];
      const auto record =
          claims_.prepare(claim.uid(), cat(claim.space(), "/", claim.name()), until);
      if (!record) {
        outcome.set_error(printable(record.error().message));
        continue;
      }
      for (const ClaimRecord::Part& part : record->parts()) {
        dra::Prepared::Device& device = *outcome.add_devices();
        device.add_request_names(part.request());
        device.set_pool_name(part.pool());
        device.set_device_name(part.device());
        device.add_cdi_device_ids(cat(options_.gpu_kind, "=", part.uuid()));
        device.add_cdi_device_ids(cat(kClaimKind, "=", record->uid()));
      }
    }
    return grpc::Status::OK;
  }

  grpc::Status NodeUnprepareResources(grpc::ServerContext* context, const dra::Claims* request,
                                      dra::Unprepared* reply) override {
    const Clock::time_point until = deadline_of(*context);
    for (const dra::Claims::Claim& claim : request->claims()) {
      const Status done = claims_.unprepare(claim.uid(), until);
      (*reply->mutable_claims())[claim.uid()].set_error(done ? ""
                                                             : printable(done.error().message));
    }
    return grpc::Status::OK;
  }

 private:
  [[nodiscard]] std::string endpoint() const { return options_.own_dir() + "/dra.sock"; }
  [[nodiscard]] std::string registration() const {
    return cat(options_.kubelet_dir, "/plugins_registry/", kDriver, "-reg.sock");
  }

  const Options& options_;
  Claims& claims_;
  const std::function<void()> on_registered_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

Result<std::shared_ptr<void>> serve_kubelet(const Options& options, Claims& claims,
                                            std::function<void()> on_registered) {
  const auto server = std::make_shared<Server>(options, claims, std::move(on_registered));
  GPUADMIT_TRY(server->start());
  return std::shared_ptr<void>(server);
}

}  // namespace gpuadmit::kubernetes
