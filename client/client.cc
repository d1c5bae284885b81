#include "client/client.h"

#include "client/connection.h"
#include "client/grant_state.h"
#include "client/reachable.h"
#include "client/requests.h"
#include "core/base/check.h"
#include "proto/convert.h"

namespace gpuadmit {

// What the copies of a Client share.
struct detail::ClientState {
  ClientState(const std::string& socket, Duration restart_wait)
      : connection(std::make_shared<Connection>(socket, restart_wait)) {}

  // Those within CUDA_VISIBLE_DEVICES and within a container's reach. Empty: any.
  Result<std::vector<std::string>> reachable_devices(const std::stop_token& stop) {
    GPUADMIT_TRY(check_not_forked());
    std::unique_lock lock(mutex);
    // The host's GPUs seldom change, so the daemon is asked again only if none will do.
    if (reachable) {
      if (auto devices = reachable->allowed({})) {
        return devices;
      }
    }
    lock.unlock();
    GPUADMIT_ASSIGN(auto records, connection->call(v1::ListRecordsRequest(), {stop}));
    GPUADMIT_ASSIGN(const auto status, connection->call(v1::GetStatusRequest(), {stop}));
    if (records.records().empty()) {
      return std::vector<std::string>();
    }
    lock.lock();
    return reachable.emplace(std::move(records), status.simulated()).allowed({});
  }

  const std::shared_ptr<Connection> connection;
  std::mutex mutex;
  std::optional<Reachable> reachable;
};

Client::Client(const std::string& socket, Duration restart_patience)
    : state_(std::make_shared<detail::ClientState>(socket, restart_patience)) {}

Result<Grant, Failure> Client::acquire_fields(const std::vector<detail::RequestField>& fields,
                                              const std::stop_token& stop) const {
  auto message = detail::to_api(fields);
  if (message && message->devices().empty() && !message->has_pid() && !message->lease_only() &&
      message->cgroup().empty() && message->pods().empty()) {
    const auto devices = state_->reachable_devices(stop);
    if (!devices) {
      return Failure(devices.error());
    }
    message->mutable_devices()->Add(devices->begin(), devices->end());
  }
  const auto& connection = state_->connection;
  auto response = message ? connection->acquire(*message, stop) : message.error();
  if (const Status yielded = response ? connection->yield_at_gate(*response) : Done{}; !yielded) {
    return Failure(yielded.error());
  }
  GPUADMIT_TRY(detail::granted(response));
  const auto state = std::make_shared<detail::GrantState>(connection, response->grant());
  if (message->has_ttl_ms()) {
    const std::scoped_lock lock(state->mutex);
    state->in_background([&held = *state, grant = response->grant()](const std::stop_token& done) {
      if (const auto why = held.connection->keep_renewing(grant, done)) {
        held.revoke(*why);
      }
    });
  }
  if (const v1::Grant& grant = response->grant();
      grant.preemptible() || grant.has_max_time_ms() || grant.has_yield_when_idle_ms()) {
    const std::scoped_lock lock(state->mutex);
    state->watch();
  }
  return Grant(state);
}

Result<std::vector<DeviceStatus>, Failure> Client::status() const {
  const auto response = state_->connection->call(v1::GetStatusRequest());
  if (!response) {
    return Failure(response.error());
  }
  std::vector<DeviceStatus> devices;
  for (const v1::DeviceStatus& device : response->devices()) {
    devices.push_back(from_api(device));
  }
  return devices;
}

// AcquireRequest as programs of the first release lay it out. It must not change.
struct FirstReleaseRequest {
  Bytes bytes;
  std::optional<Bytes> max_bytes;
  std::vector<std::string> devices;
  std::optional<Capability> min_capability;
  std::uint32_t gpu_count;
  std::int32_t priority;
  std::string label;
  Duration wait;
  std::string request_id;
  std::optional<std::uint32_t> pid;
  bool adopt, lease_only;
  std::optional<Duration> ttl;
  std::uint32_t processes, streams;
  bool pack, gate;
  std::optional<Duration> gate_timeout;
};

// Those programs call this as Client::acquire, whose `this` is passed as the first argument.
Result<Grant, Failure> acquire_of_first_release(
    const Client& client, const FirstReleaseRequest& in,
    const std::stop_token&
        stop) asm("_ZNK8gpuadmit6Client7acquireERKNS_14AcquireRequestERKSt10stop_token");
Result<Grant, Failure> acquire_of_first_release(const Client& client, const FirstReleaseRequest& in,
                                                const std::stop_token& stop) {
  AcquireRequest request{in.bytes,      in.max_bytes,   in.devices, in.min_capability,
                         in.gpu_count,  in.priority,    in.label,   in.wait,
                         in.request_id, in.pid,         in.adopt,   in.lease_only,
                         in.ttl,        in.processes,   in.streams, in.pack,
                         in.gate,       in.gate_timeout};
  request.accepts_mig.reset();
  return client.acquire(request, stop);
}

}  // namespace gpuadmit
