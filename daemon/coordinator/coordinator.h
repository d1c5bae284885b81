// The one owner of state. A batch of tasks on its loop changes the ledger; end_batch() then stores
// the changes in one commit, and only after that sends the answers that rest on them.
#pragma once

#include "daemon/coordinator/admission.h"
#include "daemon/coordinator/maintenance.h"
#include "daemon/coordinator/reloader.h"
#include "daemon/coordinator/reports.h"

namespace gpuadmit::daemon {

class Coordinator : private core::LedgerListener {
 public:
  // `stand_ins` is the probe's environment for a simulated machine, or empty.
  Coordinator(Loop& loop, Settings settings, const probe::Environment& stand_ins,
              store::Store& store, const store::State& stored);

  // These four run on the loop. `on_ready` is called once the records are stored and each GPU has
  // been sampled, or with the reason why the daemon cannot start. Until then nothing is stored.
  void start(store::State stored, std::function<void(const Status&)> on_ready);
  // The next call, sample or Xid is judged by the new settings. Frozen records stay as they are.
  void swap_settings(Settings settings);
  // Answers every call that waits, and grants no more.
  void close();
  // Calls `on_stopped` when the probe has gone.
  void stop(Loop::Task on_stopped);

  // From any thread. The handler runs on the loop, and the call is finished exactly once.
  void serve(CallPtr call, std::function<Status(const CallPtr&)> handler);
  void cancel(CallPtr call);
  // `then` runs on any thread, once the usage up to now is stored.
  void store_usage(usage::Recorder::Then then) {
    loop_.post([this, then = std::move(then)] { usage_.flush(then); });
  }
  [[nodiscard]] const RecordBoard& records() const { return registry_.board(); }
  [[nodiscard]] const CurrentSettings& settings() const { return settings_; }

  // Only on the loop.
  Admission& admission() { return admission_; }
  Maintenance& maintenance() { return maintenance_; }
  Reports& reports() { return reports_; }
  Reloader& reloader() { return reloader_; }
  void set_observer(DecisionObserver* observer) { calls_.observer = observer; }

 private:
  Status store(const core::Grant& grant, bool is_new) override;
  void changed(const core::Grant& grant, core::Change change) override;
  void forgotten(core::GrantId id) override { writer_.forgotten(id); }
  void queued(const core::Waiter& waiter) override { store_.put(store::row_of(waiter)); }
  void dequeued(const core::Waiter& waiter) override { store_.put(store::erasure_of(waiter)); }
  void waited(const core::Waiter& waiter) override { usage_.waited(waiter); }
  void noticed(const core::Device& device, const Use& use) override;
  void wants_sample(const core::Device& device) override { sampler_.want_sample(device.id); }
  [[nodiscard]] bool can_store() const override { return store_.problem().empty(); }
  void granted(core::CallId call_id, const core::Grant& grant, bool abandon_if_unheard) override;
  void refused(core::CallId call_id, const core::Request& request,
               const core::DetailedRefusal& refusal) override;

  Status recover(store::State stored);
  [[nodiscard]] std::set<core::ProcessId> watched_processes() const;
  void process_exited(core::ProcessId process);
  void tick();
  bool become_ready();
  void make_up_for_stall();
  void advance();
  void end_batch();
  void commit_and_answer();
  bool undo(const StateWriter::Unstored& unstored);
  void wake_by(std::optional<Instant> deadline);

  Loop& loop_;
  CurrentSettings settings_;
  store::Store& store_;
  core::Ledger ledger_;
  Outbox outbox_;
  StateWriter writer_{store_};
  EventLog events_;
  usage::Recorder usage_{loop_, ledger_, store_.directory()};
  PendingCalls calls_{ledger_, outbox_};
  GrantWatchers watchers_{ledger_, outbox_};
  DeviceRegistry registry_{settings_, ledger_, store_, writer_, events_};
  Discovery discovery_{settings_, ledger_, registry_, events_};
  HealthMonitor health_{settings_, ledger_, registry_, events_};
  Sampler sampler_;
  ProcessWatch processes_{loop_, [this](core::ProcessId process) { process_exited(process); }};
  Admission admission_{loop_,     settings_, ledger_,  outbox_,    calls_,
                       watchers_, registry_, sampler_, processes_, usage_.peaks()};
  Maintenance maintenance_{ledger_,  store_,  registry_, health_,
                           sampler_, events_, outbox_,   processes_};
  Reports reports_;
  Reloader reloader_{loop_,   settings_, registry_,
                     events_, outbox_,   [this](Settings next) { swap_settings(std::move(next)); }};

  std::unique_ptr<Loop::Timer> tick_timer_ = loop_.timer([this] { tick(); });
  std::unique_ptr<Loop::Timer> deadline_timer_ = loop_.timer([] {});  // its task ends a batch
  Instant last_heartbeat_ = core::kNever;  // kNever while nothing needs one
  std::function<void(const Status&)> on_ready_;
  Loop::Task on_stopped_;
  Instant stop_deadline_;
  bool closed_ = false;
};

}  // namespace gpuadmit::daemon
