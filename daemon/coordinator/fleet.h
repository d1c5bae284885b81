// The host's GPUs as the probe finds them: their records, samples and health.
#pragma once

#include <list>

#include "daemon/coordinator/journal.h"
#include "daemon/probe/supervisor.h"
#include "daemon/settings/settings.h"

namespace gpuadmit::daemon {

class Fleet : private probe::ProbeListener {
 public:
  // One GPU: what is stored of it, and where its sampling stands.
  struct Slot : store::DeviceState {
    std::optional<core::Record> draft;  // what the next record would be, but for its generations
    bool open = false;                  // the serving probe has it, at nvml_index
    std::string problem;                // why it is not open
    std::string failure;                // why its last reading failed
    std::string reset_sign;             // why its generation last rose
    std::optional<Instant> sampled_at;
    std::optional<Instant> asked_at;  // while a sample is under way
    std::uint64_t wanted_round = 0;
    std::uint64_t asked_round = 0;
    std::uint64_t answered_round = 0;
    bool held_open = false;
    bool has_left = false;  // it is retired once it has no grant
    std::map<std::uint32_t, Instant> xids_noted;
    store::DeviceState saved;
    Instant saved_at;
    std::uint64_t saved_revision = 0;  // of its account's attributions
  };

  Fleet(Loop& loop, const Settings& settings, probe::Environment environment, core::Ledger& ledger,
        store::Store& store, Journal& journal);

  // fleet.cc: samples and health.
  // Gives the ledger the stored devices. `daemon` is the state of this run.
  void restore(const store::State& stored, store::DaemonState daemon);
  void start();
  void stop();
  void tick();
  // Lets devices whose last sample is too old go UNKNOWN.
  void notice_silence();
  void want_sample(const core::DeviceId& id);
  // Returns a round, which sampled() says has been answered.
  std::uint64_t want_all_samples();
  // A sample that has been under way for `patience` is not waited for.
  [[nodiscard]] bool sampled(std::uint64_t round, Duration patience = kForever) const;
  // Whether the driver has been looked at since start(), and each GPU read or found unreadable.
  [[nodiscard]] bool settled() const { return looked_ && sampled(looked_round_); }
  void send_samples();
  void save_attributions();
  // Stores and applies what has changed in the slot's health.
  void refresh(Slot& slot);

  // fleet_discovery.cc: which GPUs there are, and their records.
  [[nodiscard]] std::vector<core::DeviceName> names() const;
  Result<Slot*> select(std::string_view device);
  [[nodiscard]] std::vector<std::string> warnings() const;
  // The GPUs that have a record and have not left the host.
  std::vector<Slot*> slots();
  bool take_records_changed() { return std::exchange(records_changed_, false); }
  // Until this is called, settings that do not fit a GPU stop the daemon.
  void begin_serving() { serving_ = true; }
  [[nodiscard]] const std::optional<Error>& reason_to_stop() const { return reason_to_stop_; }

  // Detaches from the driver, or attaches, as the new state says.
  void set_daemon_state(store::DaemonState daemon);
  [[nodiscard]] const store::DaemonState& daemon_state() const { return daemon_; }
  [[nodiscard]] bool detached() const { return daemon_.detached || !daemon_.detachers.empty(); }
  [[nodiscard]] std::vector<pid_t> probes() const { return supervisor_.alive(); }
  [[nodiscard]] const std::string& driver_problem() const { return driver_problem_; }

 private:
  void found(const probe::Inventory& inventory) override;
  void lost_driver(const std::string& problem, probe::Loss loss) override;
  void read(std::uint32_t index, const probe::Reading& reading) override;
  void xid(std::uint32_t index, std::uint32_t number) override;
  void suspects_lost_gpu() override { want_all_samples(); }

  Slot* open_slot(std::uint32_t index);
  [[nodiscard]] bool is_overdue(Instant asked_at) const;
  void close_all(const std::string& problem);
  [[nodiscard]] core::Incarnation incarnation(const Slot& slot) const;
  [[nodiscard]] core::Condition condition(const Slot& slot) const;
  void apply_condition(Slot& slot);
  void save(Slot& slot);
  void save_generations();

  Slot& identify(const probe::Found& found, const std::vector<Slot*>& taken);
  void draft_record(Slot& slot, const probe::Found& found);
  void leave_gaps(const std::vector<Slot*>& listed);
  void miss(Slot& slot, bool may_retire);
  void retire_if_idle(Slot& slot);
  [[nodiscard]] std::uint32_t free_ordinal(const Slot& slot, std::uint32_t wanted) const;
  [[nodiscard]] bool is_current(const Slot& slot) const;
  void freeze_if_due(Slot& slot);
  static std::string title(const Slot& slot);

  const Settings& settings_;
  core::Ledger& ledger_;
  store::Store& store_;
  Journal& journal_;
  probe::Supervisor supervisor_;
  store::DaemonState daemon_;
  store::Generations generations_;
  std::list<Slot> slots_;
  std::int64_t last_record_ = 0;
  std::uint64_t round_ = 0;
  std::uint64_t looked_round_ = 0;
  bool looked_ = false;
  bool has_had_full_inventory_ = false;
  bool records_changed_ = true;
  bool serving_ = false;
  int retries_for_sources_ = 0;
  std::string driver_problem_;
  std::optional<Error> reason_to_stop_;
};

}  // namespace gpuadmit::daemon
