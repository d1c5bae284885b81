#include "daemon/store/rows.h"

#include <algorithm>

#include "core/base/check.h"

namespace gpuadmit::store {
namespace {

Status check_devices(const State& state) {
  for (const core::Grant& grant : state.grants) {
    for (const core::GrantDevice& part : grant.devices) {
      const auto device = std::ranges::find(state.devices, part.device, &DeviceState::id);
      if (device == state.devices.end() || device->retired) {
        return invalid("grant ", core::format_grant_id(grant.id), " is on a GPU that it lacks");
      }
    }
  }
  return Done{};
}

}  // namespace

Status read_generations(Database& database, Generations& generations) {
  State state;
  const Status daemon = read_daemon(database, state.daemon);
  const Status devices = read_devices(database, state.devices);
  generations.backend = std::max(generations.backend, state.daemon.backend_generation);
  for (const DeviceState& device : state.devices) {
    std::uint64_t& known = generations.devices[device.id];
    known = std::max(known, device.health.generation);
  }
  return daemon ? devices : daemon;
}

Result<State> read_state(Database& database) {
  State state;
  GPUADMIT_TRY(read_daemon(database, state.daemon));
  GPUADMIT_TRY(read_devices(database, state.devices));
  GPUADMIT_TRY(read_attributions(database, state.attributions));
  GPUADMIT_TRY(read_grants(database, state.grants, state.ended));
  GPUADMIT_TRY(read_waiters(database, state.waiters));
  GPUADMIT_ASSIGN(state.last_record, database.last_key(Table::kRecords));
  GPUADMIT_ASSIGN(state.last_event, database.last_key(Table::kEvents));
  GPUADMIT_TRY(check_devices(state));
  return state;
}

}  // namespace gpuadmit::store
