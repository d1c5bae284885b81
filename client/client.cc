#include "client/client.h"

#include "client/connection.h"
#include "client/grant_state.h"
#include "client/reachable.h"
#include "client/requests.h"
#include "core/base/check.h"
#include "proto/convert.h"

// Stands in for the registration of the generated messages: see CMakeLists.txt.
extern "C" void gpuadmit_register_nothing(void* /*runner*/, const void* /*table*/) {}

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

Result<Grant, Failure> Client::acquire(const AcquireRequest& request,
                                       const std::stop_token& stop) const {
  auto message = detail::to_api(request);
  if (message && request.devices.empty() && !request.pid && !request.lease_only) {
    const auto devices = state_->reachable_devices(stop);
    if (!devices) {
      return Failure(devices.error());
    }
    message->mutable_devices()->Add(devices->begin(), devices->end());
  }
  const auto& connection = state_->connection;
  const auto response = message ? connection->acquire(*std::move(message), stop) : message.error();
  GPUADMIT_TRY(detail::granted(response));
  const auto state = std::make_shared<detail::GrantState>(connection, response->grant());
  if (request.ttl) {
    const std::scoped_lock lock(state->mutex);
    state->in_background([&held = *state, grant = response->grant()](const std::stop_token& done) {
      if (const auto why = held.connection->keep_renewing(grant, done)) {
        held.revoke(*why);
      }
    });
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

}  // namespace gpuadmit
