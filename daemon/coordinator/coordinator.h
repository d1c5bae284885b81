// The one owner of state. Tasks on its loop change the ledger; settle() then stores the changes,
// and only after that lets the answers out.
#pragma once

#include "daemon/coordinator/admission.h"
#include "daemon/coordinator/maintenance.h"
#include "daemon/coordinator/record_board.h"
#include "daemon/coordinator/reports.h"

namespace gpuadmit::daemon {

class Coordinator {
 public:
  // `stand_ins` is the probe's environment for a simulated machine, or empty.
  Coordinator(Loop& loop, const Settings& settings, const probe::Environment& stand_ins,
              store::Store& store, const store::State& stored);

  // These three run on the loop. `on_ready` is called once the records are frozen and each GPU has
  // been sampled, or with the reason why the daemon cannot start. Until then nothing is stored.
  void start(store::State stored, std::function<void(const Status&)> on_ready);
  // Answers every call that waits, and grants no more.
  void close();
  // Calls `on_stopped` when the probe has gone.
  void stop(Loop::Task on_stopped);

  // From any thread. The handler runs on the loop, and the call is finished exactly once.
  void serve(CallPtr call, std::function<Status(const CallPtr&)> handler);
  void cancel(CallPtr call);
  [[nodiscard]] const RecordBoard& records() const { return board_; }

  // Only on the loop.
  Admission& admission() { return admission_; }
  Maintenance& maintenance() { return maintenance_; }
  Reports& reports() { return reports_; }
  void set_meter(Meter* meter) { relay_.meter = meter; }

 private:
  Status recover(store::State stored);
  [[nodiscard]] std::set<core::ProcessId> watched_processes() const;
  void process_exited(core::ProcessId process);
  void tick();
  bool become_ready();
  void publish_records();
  bool may_settle_later();
  void settle();

  Loop& loop_;
  const Settings& settings_;
  store::Store& store_;
  Outbox outbox_;
  // These three refer to each other, and use none of those references while they are made.
  Journal journal_;
  Relay relay_;
  core::Ledger ledger_;
  Fleet fleet_;
  ProcessWatch processes_;
  Admission admission_{settings_, ledger_, relay_, fleet_, processes_};
  Maintenance maintenance_{ledger_, fleet_, journal_, outbox_, processes_};
  Reports reports_;
  RecordBoard board_;

  std::unique_ptr<Loop::Timer> tick_timer_;
  std::unique_ptr<Loop::Timer> deadline_timer_;
  std::function<void(const Status&)> on_ready_;
  Loop::Task on_stopped_;
  Instant stop_deadline_;
  int unsettled_tasks_ = 0;
  bool ready_ = false;
  bool closed_ = false;
};

}  // namespace gpuadmit::daemon
