// Which GPUs the host has, and when each gets a new record. A record is stored before it is shown.
#pragma once

#include <list>

#include "core/base/text.h"
#include "daemon/coordinator/record_board.h"
#include "daemon/coordinator/state_writer.h"
#include "daemon/probe/inventory.h"

namespace gpuadmit::daemon {

// One GPU: what is stored of it, and what is known of it only while the daemon runs.
struct Gpu : store::DeviceState {
  // Kept by the DeviceRegistry.
  std::optional<core::Record> draft;  // the next record, without its generations
  bool has_left = false;              // it is retired once it has no grant
  bool record_unstored = false;       // it needs a new record, which could not be stored
  store::DeviceState saved;
  Instant saved_at;
  std::uint64_t saved_revision = 0;  // of its account's attributions

  // Kept by the Sampler.
  bool open = false;                  // the serving probe has it, at nvml_index
  bool awaits_first_reading = false;  // from the serving probe
  std::string problem;                // why it has no recent sample
  std::optional<Instant> sampled_at;  // while its last sample is recent enough to grant on
  std::optional<Instant> asked_at;    // while a sample is under way
  std::uint64_t wanted_round = 0;
  std::uint64_t asked_round = 0;
  std::uint64_t answered_round = 0;

  // Kept by the HealthMonitor.
  std::string failure;     // why its last reading failed
  std::string reset_sign;  // why its generation last rose
  bool held_open = false;  // a probe has had it open since its last reading
  std::map<std::uint32_t, Instant> xids_logged;

  [[nodiscard]] std::string title() const {
    return record ? cat("GPU ", record->device_ordinal) : id;
  }
  // With an empty `why`, its last sample goes on serving until it is too old.
  void close(const std::string& why);
};

class DeviceRegistry {
 public:
  DeviceRegistry(const CurrentSettings& settings, core::Ledger& ledger, store::Store& store,
                 StateWriter& writer, EventLog& events)
      : settings_(settings), ledger_(ledger), store_(store), writer_(writer), events_(events) {}

  // Gives the ledger the stored devices. `daemon` is the state of this run.
  void restore(const store::State& stored, store::DaemonState daemon);
  // Takes in the list of a probe that has begun to serve.
  void update(const probe::Inventory& inventory);
  // Gives the GPU a new record if it has none from this run, was reset, or can have a better one.
  void freeze_if_due(Gpu& gpu);
  void retire_if_idle(Gpu& gpu);
  void save(Gpu& gpu);
  void save_attributions();
  // Brings the board up to date.
  void publish();

  // Every GPU that has ever been seen.
  std::list<Gpu>& all() { return gpus_; }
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
  Gpu& identify(const probe::Found& found, const std::vector<Gpu*>& taken);
  void draft_record(Gpu& gpu, const probe::Found& found);
  void keep_ordinals_of_lost(const std::vector<Gpu*>& listed);
  void note_unlisted(Gpu& gpu, bool may_retire);
  [[nodiscard]] std::uint32_t free_ordinal(const Gpu& gpu, std::uint32_t wanted) const;
  [[nodiscard]] bool has_current_record(const Gpu& gpu) const;
  bool store_record(Gpu& gpu, const core::Record& record);
  void save_generations();

  const CurrentSettings& settings_;
  core::Ledger& ledger_;
  store::Store& store_;
  StateWriter& writer_;
  EventLog& events_;
  RecordBoard board_;
  store::DaemonState daemon_;
  store::Generations generations_;
  std::list<Gpu> gpus_;
  std::int64_t last_record_ = 0;
  bool has_had_full_inventory_ = false;
  bool records_changed_ = true;
};

}  // namespace gpuadmit::daemon
