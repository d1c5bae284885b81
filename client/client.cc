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

  Result<v1::AcquireResponse> acquire(const std::vector<RequestField>& fields,
                                      const std::stop_token& stop) {
    GPUADMIT_ASSIGN(v1::AcquireRequest request, to_api(fields));
    const bool is_for_caller = !request.has_pid() && !request.lease_only() &&
                               request.cgroup().empty() && request.pods().empty();
    if (is_for_caller && request.devices().empty()) {
      GPUADMIT_ASSIGN(const std::vector<std::string> devices, reachable_devices(stop));
      request.mutable_devices()->Add(devices.begin(), devices.end());
    }
    GPUADMIT_ASSIGN(v1::AcquireResponse response, connection->acquire(std::move(request), stop));
    GPUADMIT_TRY(connection->yield_at_gate(response));
    return response;
  }

  const std::shared_ptr<Connection> connection;
  std::mutex mutex;
  std::optional<Reachable> reachable;
};

Client::Client(const std::string& socket, Duration restart_patience)
    : state_(std::make_shared<detail::ClientState>(socket, restart_patience)) {}

Result<Grant, Failure> Client::acquire_fields(const std::vector<detail::RequestField>& fields,
                                              const std::stop_token& stop) const {
  const auto response = state_->acquire(fields, stop);
  GPUADMIT_TRY(detail::granted(response));
  const auto state = std::make_shared<detail::GrantState>(state_->connection, response->grant());
  state->start_threads(response->grant());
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

}  // namespace gpuadmit
