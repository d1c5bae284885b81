// The API's calls, each of which is repeated through a restart of the daemon.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>

#include "core/base/units.h"
#include "core/grants/ending.h"
#include "gpuadmit/v1/admission.pb.h"
#include "gpuadmit/v1/devices.pb.h"

// clang-format off
#define GPUADMIT_PLAIN_METHODS(X) \
  X(admission, Release) X(admission, Renew) X(admission, MarkReady) \
  X(admission, ReportLimit) X(admission, SetIdle) X(admission, SetPods) \
  X(admission, RecallGrant) X(admission, CancelWaiter) X(devices, GetUsage) X(devices, Reload) \
  X(devices, ListRecords) X(devices, GetStatus) X(devices, ListGrants) X(devices, ListEvents) \
  X(devices, Drain) X(devices, Resume) X(devices, Detach) X(devices, Attach)
// clang-format on

namespace gpuadmit::detail {

struct CallOptions {
  std::stop_token stop;
  // How long the daemon may be away. Default: the connection's.
  std::optional<Duration> restart_wait;
  // How long a daemon that is there may take, beyond the call's own wait. One that starts beside a
  // hung GPU can need most of this.
  Duration answer_limit = std::chrono::seconds(60);
};

std::string random_request_id();
// Fails in a forked child whose parent has made a call.
Status check_not_forked();

class Connection {
 public:
  explicit Connection(const std::string& socket, Duration restart_wait = std::chrono::seconds(30));

  [[nodiscard]] const std::string& socket() const { return socket_; }

#define GPUADMIT_DECLARE(service, Method)                               \
  Result<v1::Method##Response> call(const v1::Method##Request& request, \
                                    const CallOptions& options = {});
  GPUADMIT_PLAIN_METHODS(GPUADMIT_DECLARE)
#undef GPUADMIT_DECLARE

  // Waits for the gate too, if the request asks for it. With `wait_covers_gate` that ends with the
  // request's wait, and the grant is then returned still WAITING. So is one that is recalled at the
  // gate. When it is stopped it leaves neither a waiter nor a grant behind.
  Result<v1::AcquireResponse> acquire(v1::AcquireRequest request, const std::stop_token& stop,
                                      bool wait_covers_gate = false);
  // Releases a grant that was recalled at the gate, and puts a refusal in its place.
  Status yield_at_gate(v1::AcquireResponse& response);
  // The daemon may be away for the rest of the wait, and the growth keeps its place meanwhile.
  Result<v1::ResizeResponse> call(v1::ResizeRequest request, const CallOptions& options = {});
  Result<v1::ReleaseResponse> release(const std::string& grant_id, const CallOptions& options = {},
                                      bool may_linger = false, bool failed = false);
  // Returns the grant's first state that has ended or satisfies `until`. It outlasts any absence of
  // the daemon.
  Result<v1::Grant> watch(const std::string& grant_id, const std::stop_token& stop,
                          const std::function<bool(const v1::Grant&)>& until = nullptr);
  // Renews the lease until it is stopped, or returns why the grant has ended.
  std::optional<Ending> keep_renewing(const v1::Grant& grant, const std::stop_token& stop);

 private:
  struct Stubs;
  struct CallTry;

  Result<std::shared_ptr<Stubs>> connect();
  Status retry(const CallOptions& options, const std::function<Status(CallTry&)>& try_once);
  // Releases, on a thread of its own, whenever the daemon is back.
  void release_eventually(const v1::ReleaseRequest& request) const;
  Status pass_gate(v1::AcquireResponse& response, Duration limit, const std::stop_token& stop);

  const std::string socket_;
  const Duration restart_wait_;
  std::mutex mutex_;
  std::shared_ptr<Stubs> stubs_;
  bool has_connected_ = false;
};

}  // namespace gpuadmit::detail
