// All the rows that a restart recovers, read back and checked against each other.
#pragma once

#include <map>
#include <vector>

#include "daemon/store/device_rows.h"
#include "daemon/store/generations.h"
#include "daemon/store/grant_rows.h"

namespace gpuadmit::store {

struct State {
  DaemonState daemon;
  std::vector<DeviceState> devices;
  std::map<std::int64_t, Attributions> attributions;  // by the device's key
  std::vector<core::Grant> grants;
  std::vector<core::EndedGrant> ended;
  std::vector<core::Waiter> waiters;
  std::int64_t last_record = 0;
  std::int64_t last_event = 0;
  Generations generations;  // from their own file
};

Result<State> read_state(Database& database);
// Raises `generations` to those in the database. Fails unless all of them could be read.
Status read_generations(Database& database, Generations& generations);

}  // namespace gpuadmit::store
