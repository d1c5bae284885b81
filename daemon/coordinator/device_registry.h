// Which GPUs the host has, and when each gets a new record. A record is stored before it is shown.
#pragma once

#include <unordered_map>

#include "daemon/coordinator/event_log.h"
#include "daemon/coordinator/gpu.h"
#include "daemon/coordinator/record_board.h"
#include "daemon/coordinator/state_writer.h"

namespace gpuadmit::daemon {

class DeviceRegistry {
 public:
  DeviceRegistry(const CurrentSettings& settings, core::Ledger& ledger, store::Store& store,
                 StateWriter& writer, EventLog& events)
      : settings_(settings), ledger_(ledger), store_(store), writer_(writer), events_(events) {}

  // Gives the ledger the stored devices. `daemon` is the state of this run.
  void restore(const store::State& stored, store::DaemonState daemon);
  // For a GPU that the driver lists: makes it known, or brings it back.
  Gpu& enter(const core::DeviceId& id);
  void find_parent(Gpu& gpu);
  // Gives the GPU a new record if it has none from this run, was reset, has another compute mode,
  // or can have a better one.
  void freeze_if_due(Gpu& gpu);
  void retire_if_idle(Gpu& gpu);
  void save(Gpu& gpu);
  void save_attributions();
  // Tells the ledger anew who may be granted each device.
  void apply_users();
  // Shows the current records on the board, if they have changed.
  void publish();

  // Every GPU that has ever been seen.
  Gpus& all() { return gpus_; }
  // Null where there has never been one.
  Gpu* find(const core::DeviceId& id);
  // The GPU, and then its MIG instances.
  std::vector<Gpu*> with_instances(Gpu& gpu);
  // Those that have a record and have not left the host.
  std::vector<Gpu*> present();
  [[nodiscard]] std::vector<core::DeviceName> names() const;
  Result<Gpu*> select(std::string_view device);
  [[nodiscard]] const RecordBoard& board() const { return board_; }

  void set_daemon_state(store::DaemonState daemon);
  [[nodiscard]] const store::DaemonState& daemon_state() const { return daemon_; }

  // Until the daemon serves, nothing is committed, and settings that do not fit a GPU stop it.
  bool serving = false;
  std::optional<Error> reason_not_to_start;

 private:
  [[nodiscard]] bool has_current_record(const Gpu& gpu) const {
    return gpu.has_record_of(daemon_.backend_generation);
  }
  bool store_record(Gpu& gpu, const core::Record& record);
  void save_generations();
  void give_to_ledger(const Gpu& gpu);
  void give_users_to_ledger(const Gpu& gpu);

  const CurrentSettings& settings_;
  core::Ledger& ledger_;
  store::Store& store_;
  StateWriter& writer_;
  EventLog& events_;
  RecordBoard board_;
  store::DaemonState daemon_;
  store::Generations generations_;
  Gpus gpus_;
  std::unordered_map<core::DeviceId, Gpu*> by_id_;
  std::int64_t last_record_ = 0;
  bool records_changed_ = true;
};

}  // namespace gpuadmit::daemon
