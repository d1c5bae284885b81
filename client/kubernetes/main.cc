// gpuadmit-kubelet-plugin: the DRA driver that offers the daemon's GPUs to Kubernetes.
#include <algorithm>

#include "client/cli/signals.h"
#include "client/kubernetes/kubelet_server.h"
#include "client/kubernetes/publisher.h"
#include "client/kubernetes/reconciler.h"
#include "os/files.h"
#include "os/sleep.h"

namespace gpuadmit::kubernetes {
namespace {

constexpr Duration kTick = std::chrono::seconds(1);

// Bytes that are held back wait for a sample, which then says whose they are.
Result<v1::GetStatusResponse> read_status(ClaimGrants& grants) {
  Result<v1::GetStatusResponse> status = grants.status(false);
  const auto holds_back = [](const v1::DeviceStatus& gpu) { return gpu.held_back_bytes() > 0; };
  return status && std::ranges::any_of(status->devices(), holds_back) ? grants.status(true)
                                                                      : status;
}

Status run(const Options& options, const std::stop_token& stop) {
  const ApiServer api(options, stop);
  ClaimGrants grants(options.socket, stop);
  Claims claims(options, api, grants, stop);
  GPUADMIT_TRY(claims.files().make_folders());
  const Result<os::Fd> lock = os::lock_file(options.own_dir() + "/lock");
  if (!lock && lock.error().code == ErrorCode::kFailedPrecondition) {
    return invalid("another gpuadmit-kubelet-plugin is running on this node");
  }
  GPUADMIT_TRY(lock);
  Reconciler reconciler(api, grants, claims);
  Publisher publisher(options, api, grants);
  GPUADMIT_ASSIGN(const auto server,
                  serve_kubelet(options, claims, [&] { reconciler.recheck_all(); }));
  say("serving the node ", options.node);

  FailureLog failures("asking the daemon");
  do {
    const Result<v1::GetStatusResponse> status = read_status(grants);
    if (stop.stop_requested()) {
      break;
    }
    publisher.follow(status, Clock::now());
    if (failures.note(status)) {
      reconciler.update(*status, Clock::now());
    }
  } while (os::sleep_for(kTick, stop));
  return Done{};
}

}  // namespace
}  // namespace gpuadmit::kubernetes

int main(int argc, char** argv) {
  using namespace gpuadmit;
  const auto options = kubernetes::read_options(argc, argv);
  if (const int* status = std::get_if<int>(&options)) {
    return *status;
  }
  std::signal(SIGPIPE, SIG_IGN);
  const std::stop_source stop;
  cli::handle_signals(cli::block_signals({SIGTERM, SIGINT}),
                      [stop](const siginfo_t& /*signal*/) { stop.request_stop(); });
  const Status ran = kubernetes::run(std::get<kubernetes::Options>(options), stop.get_token());
  if (!ran) {
    kubernetes::say("error: ", ran.error().message);
  }
  return ran ? 0 : 1;
}
