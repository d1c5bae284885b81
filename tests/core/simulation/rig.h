// The real ledger, wired to the auditor as the daemon would wire it to its store and its probe.
// Each method tells the auditor of an event, and then the ledger.
#pragma once

#include "core/ledger.h"
#include "tests/core/simulation/auditor.h"
#include "tests/core/simulation/machine.h"

namespace gpuadmit::simulation {

using audit::Id;
// How often each thing happened, so that a run can show that it proved something.
using Tally = std::map<std::string_view, std::uint64_t>;

audit::Shown shown(const core::Grant& grant);

class Rig : private core::LedgerListener {
 public:
  struct Probe {
    bool lists_sizes = true;
    bool wanted = false;
    std::uint64_t serial = 0;   // of the sample under way, or 0
    std::optional<Bytes> free;  // once it has been read
    std::vector<audit::Listed> listed;
    Bytes taken_at_reading = 0;
    Bytes taken_at_last_sample = 0;
  };

  Rig(const std::vector<core::Record>& records, const audit::Bounds& bounds,
      audit::Machine& machine, Tally& tally);

  void ask(const audit::Ask& ask, audit::Time wait);
  void ask_with_other_parameters(const audit::Ask& ask);
  void resize(Id grant, Bytes bytes, audit::Time wait);
  void cancel(Id call);
  void withdraw(const audit::Ask& ask);
  void end(Id grant, audit::End why);
  void leave(Id grant);
  void set_idle(Id grant, std::optional<audit::Idle> idle);
  void recall(Id grant);
  void set_fair_share(bool on);
  void renew(Id grant);
  void mark_ready(Id grant);
  void kill(Id process);
  void pass(audit::Time time);
  void stall(audit::Time length);
  void set_health(std::size_t gpu, Health health);
  void reset(std::size_t gpu);
  // Begins a sample, reads it or delivers it, whichever is next. Returns whether it delivered.
  bool probe(std::size_t gpu);
  // `dying` exits while the daemon is down, unless it is 0.
  void restart(bool cleanly, audit::Time downtime, Id dying);

  // Ends a batch of events.
  void check();
  void check_status(std::size_t gpu);

  [[nodiscard]] const core::Ledger& ledger() const { return *ledger_; }
  [[nodiscard]] Health health(std::size_t gpu) const { return device(gpu).condition.health; }

  audit::Auditor auditor;
  std::vector<Probe> probes;
  std::optional<RefusalReason> last_refusal;

 private:
  // listener.cc
  [[nodiscard]] std::map<Id, double> turns() const;
  void report_holds();
  Status store(const core::Grant& grant, bool is_new) override;
  void changed(const core::Grant& grant, core::Change change) override;
  void forgotten(core::GrantId id) override;
  void queued(const core::Waiter& waiter) override;
  void dequeued(const core::Waiter& waiter) override;
  void noticed(const core::Device& /*device*/, const Use& /*use*/) override {}
  void wants_sample(const core::Device& device) override;
  [[nodiscard]] bool can_store() const override { return !auditor.disk_is_full; }
  void granted(core::CallId call_id, const core::Grant& grant, bool abandon_if_unheard) override;
  void refused(core::CallId call_id, const core::Request& request,
               const core::DetailedRefusal& refusal) override;

  [[nodiscard]] const core::Device& device(std::size_t gpu) const {
    return *ledger_->devices()[gpu];
  }
  [[nodiscard]] core::Instant now() const { return core::Instant(Duration(now_)); }
  [[nodiscard]] core::ProcessId identity(Id process);
  [[nodiscard]] core::Request request_of(const audit::Ask& ask);
  void start();
  void take_call(const std::function<Status(core::CallId)>& ask_ledger);
  [[nodiscard]] std::set<core::GrantId> recalls_that_are_stored() const;
  void deliver(std::size_t gpu);

  audit::Machine& machine_;
  Tally& tally_;
  core::Limits limits_;
  std::vector<std::shared_ptr<const core::Record>> records_;
  std::unique_ptr<core::Ledger> ledger_;
  audit::Time now_ = 0;
  bool is_recovering_ = false;
  std::uint64_t backend_generation_ = 0;
  Id last_call_ = 0;
  core::GrantId last_grant_{};
  std::map<core::Arrival, Id> first_calls_;  // of the waiters
  std::map<Id, std::uint32_t> pids_;

  // The store.
  std::map<core::GrantId, core::Grant> grants_;
  std::vector<core::EndedGrant> ended_;
  std::map<core::Arrival, core::Waiter> waiters_;
  std::vector<std::pair<std::uint64_t, std::vector<core::Attribution>>> attributions_;
};

}  // namespace gpuadmit::simulation
