// The live grants, from their start to their end. Whether there is room for one is decided above.
#pragma once

#include "core/grants/device.h"
#include "core/grants/fair_share.h"
#include "core/grants/request_log.h"
#include "core/grants/start_gate.h"
#include "core/grants/yield_index.h"

namespace gpuadmit::core {

enum class Change {
  kResized,
  kGate,
  kLease,
  kOverdue,
  kLimit,
  kCgroups,
  kPeak,
  kActivity,
  kOverrun,
  kIdle,
  kRecalled,
  kRecallEnded,
  kLate,
  kLingers,
  kEnded
};

class GrantListener {
 public:
  virtual ~GrantListener() = default;

  // Stores a new or grown grant. It takes effect only if this succeeds.
  virtual Status store(const Grant& grant, bool is_new) = 0;
  virtual void changed(const Grant& grant, Change change) = 0;
  virtual void forgotten(GrantId ended_grant) = 0;
  // A stranger came, went or changed, or a holder began to overrun.
  virtual void noticed(const Device& device, const Use& use) = 0;
};

class GrantTable {
 public:
  GrantTable(const Devices& devices, RequestLog& log, std::uint64_t backend_generation,
             GrantListener& listener);

  // The grant that would be opened next. With a predecessor, which lingers, it takes that one's
  // place, and opening it ends that one.
  [[nodiscard]] Grant draft(const Request& request, Rank rank, const std::vector<Device*>& devices,
                            Bytes bytes, Instant now, const Grant* predecessor) const;
  Result<const Grant*> open(Grant draft, const Grant* predecessor);
  Result<const Grant*> resize(GrantId id, Bytes bytes);
  const Grant& insert(Grant grant);
  void insert(EndedGrant grant);

  // These do nothing to a grant that has ended.
  void end(GrantId id, const EndCause& cause);
  // For a grant whose holder has gone: it lingers if it asked to and is not recalled, or else ends.
  void leave(GrantId id, const EndCause& cause, Instant now);
  void renew(GrantId id, std::optional<Duration> ttl, Instant now);
  void mark_ready(GrantId id);
  void mark_failed(GrantId id);
  void report_limit(GrantId id, ReportedLimit limit, Bytes refused_bytes);
  void set_pods(GrantId id, std::vector<std::string> pods);
  void see_cgroup(GrantId id, std::uint64_t inode);
  // Returns whether that changed anything.
  bool set_idle(GrantId id, std::optional<Idle> idle, bool for_lack_of_work = false);
  // A grant that is recalled already keeps its deadline. One that lingers ends.
  void recall(GrantId id, Recall recall);
  // Asks the holder to stop, for a cause other than a waiter, so this is never withdrawn. `reason`
  // is shown in the waiter's place.
  void recall_to_end(GrantId id, RecallCause cause, Use reason, Instant now);
  void end_recall(GrantId id);
  void leave_all_of(ProcessId process, Instant now);
  // Brings a device's grants up to its last sample. Returns whether one has become idle or busy.
  bool note_use(Device& device, const std::optional<std::vector<std::uint32_t>>& active_pids,
                Instant now);

  // Acts on the deadlines that have come, and moves the gate on. Returns whether that can matter to
  // the queue.
  bool advance(Instant now);
  [[nodiscard]] Instant next_deadline() const;
  // Apart from the deadlines, because no stall puts it off: the holder has had its time anyway.
  [[nodiscard]] Instant next_time_limit() const {
    return time_limits_.empty() ? kNever : time_limits_.begin()->first;
  }
  void postpone_deadlines(Duration by);
  // Nobody could renew, yield or take over while the daemon was away.
  void restart_clocks(Instant now);

  [[nodiscard]] const std::map<GrantId, Grant>& all() const { return grants_; }
  [[nodiscard]] const Grant* find(GrantId id) const;
  [[nodiscard]] GrantId next_id() const { return GrantId{next_id_}; }
  [[nodiscard]] std::uint32_t count_of(std::uint32_t uid) const;
  [[nodiscard]] bool has_any(ProcessId process) const;
  [[nodiscard]] std::vector<const Grant*> all_of(ProcessId process) const;
  [[nodiscard]] const YieldIndex& yielding() const { return yielding_; }
  // Since when all its devices have told whether it is used. kNever where one does not.
  [[nodiscard]] Instant watched_since(const Grant& grant, Instant now) const;
  FairShare& shares() { return shares_; }
  [[nodiscard]] const FairShare& shares() const { return shares_; }

 private:
  Grant* live(GrantId id);
  void forget_if_abandoned(Request& request, const EndCause& cause);
  void attach(Grant& grant);
  void detach(Grant& grant);
  void set_deadline(Grant& grant, Instant Grant::*which, Instant to);
  void enter_deadlines(Grant& grant);
  void transition(Grant& grant, GrantEvent event, Instant deadline = kNever);
  void raise_peak(const Device& device, Grant& grant, Bytes bytes);
  bool note_activity(Grant& grant, bool may_work, Instant now);

  const Devices& devices_;
  RequestLog& log_;
  GrantListener& listener_;
  std::map<GrantId, Grant> grants_;
  std::set<std::pair<ProcessId, GrantId>> by_process_;
  std::unordered_map<std::uint32_t, std::uint32_t> counts_;  // by uid
  std::multiset<std::pair<Instant, GrantId>> deadlines_;
  std::set<std::pair<Instant, GrantId>> time_limits_;
  FairShare shares_;
  StartGate gate_;
  YieldIndex yielding_;
  std::uint64_t next_id_;
};

}  // namespace gpuadmit::core
