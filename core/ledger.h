// The ledger: grants, the queue and the start gate. It is handed the time and the samples, says
// when it next needs the time, and reports what it decides to a listener.
#pragma once

#include <deque>
#include <map>
#include <set>
#include <unordered_map>
#include <vector>

#include "core/grants/request_log.h"
#include "core/schedule/placement.h"

namespace gpuadmit::core {

enum class Change { kResized, kGate, kLease, kOverdue, kPeak, kEnded };

// A method may read the ledger, but not change it.
class LedgerListener {
 public:
  virtual ~LedgerListener() = default;

  // Stores a new or grown grant. It takes effect only if this succeeds.
  virtual Status store(const Grant& grant, bool is_new) = 0;
  virtual void changed(const Grant& grant, Change change) = 0;
  virtual void forgotten(GrantId ended_grant) = 0;
  virtual void queued(const Waiter& waiter) = 0;
  virtual void dequeued(const Waiter& waiter) = 0;
  // A stranger came, went or changed, or a holder began to overrun.
  virtual void noticed(const Device& device, const Use& use) = 0;
  virtual void wants_sample(const Device& device) = 0;

  // Each call gets exactly one of these two, unless it is cancelled first. `only_witness` says
  // that the grant came from the queue and no other call was told of it.
  virtual void granted(CallId call_id, const Grant& grant, bool only_witness) = 0;
  virtual void refused(CallId call_id, const Request& request, const Refusal& refusal) = 0;
};

// How long a waiter from before a restart keeps its place for its client to retry.
inline constexpr Duration kRejoinGrace = std::chrono::seconds(10);
// How long a request may wait for a sample that could only improve its answer.
inline constexpr Duration kPatience{250};

class Ledger {
 public:
  Ledger(Limits limits, std::uint64_t backend_generation, LedgerListener& listener);
  Ledger(const Ledger&) = delete;
  Ledger& operator=(const Ledger&) = delete;

  // Devices. A new generation, or a fault, ends the device's grants.
  void set_record(const DeviceId& id, std::shared_ptr<const Record> record, Instant now,
                  const std::string& why = "");
  void set_condition(const DeviceId& id, Condition condition, Instant now);
  void remove_device(const DeviceId& id);  // which has no grants
  std::uint64_t begin_sample(const DeviceId& id);
  void apply_sample(const DeviceId& id, Sample sample, Instant now);

  // Recovery, after set_record and in this order.
  void restore(EndedGrant grant);
  void restore(Grant grant);
  void restore(const DeviceId& id, const std::vector<Attribution>& attributions);
  void restore(Waiter waiter);
  // When calls can come again: leases get one more TTL, and waiters their time to rejoin.
  void restart_clocks(Instant now);

  // An error means that the call will get no answer, and that nothing changed.
  Status acquire(CallId call_id, Request request, Duration wait, Instant now);
  Status resize(CallId call_id, GrantId id, Bytes bytes, Instant now);
  void cancel(CallId call_id, Instant now);
  // Refuses the waiter with this request id, if there is one, and returns the id's grant.
  std::optional<GrantId> withdraw(std::uint32_t uid, const std::string& request_id, Instant now);
  // These do nothing to a grant that has ended.
  void end(GrantId id, const EndCause& ending, Instant now);
  void renew(GrantId id, std::optional<Duration> ttl, Instant now);
  void mark_ready(GrantId id, Instant now);
  void process_exited(ProcessId process, Instant now);

  void advance(Instant now);
  [[nodiscard]] std::optional<Instant> next_deadline() const;
  // Refuses every call from now on. Waiters keep their stored places.
  void close(Instant now);

  [[nodiscard]] const Devices& devices() const { return devices_; }
  [[nodiscard]] const Device* device(const DeviceId& id) const;
  [[nodiscard]] const std::map<GrantId, Grant>& grants() const { return grants_; }
  [[nodiscard]] const Grant* grant(GrantId id) const;
  [[nodiscard]] const EndedGrant* ended(GrantId id) const { return log_.ended(id); }
  [[nodiscard]] const Queue& queue() const { return queue_; }
  // The processes to which grants and waiters are bound.
  [[nodiscard]] std::set<ProcessId> processes() const;
  // Whether a grant with this id was ever made, by this daemon or perhaps by an earlier one.
  [[nodiscard]] bool may_have_issued(GrantId id) const { return id < GrantId{next_grant_}; }
  [[nodiscard]] bool knows_request(std::uint32_t uid, const std::string& request_id) const {
    return log_.find(uid, request_id) != nullptr;
  }
  [[nodiscard]] Refusal ended_refusal(GrantId id) const;
  // As a new holder would find it.
  [[nodiscard]] DeviceStatus status(const Device& device, std::size_t most_uses) const;
  // What that holder would get of the status's available bytes, given attempts, streams and queue.
  [[nodiscard]] Bytes within_reach(const DeviceStatus& status) const;

 private:
  struct Growth {
    CallId call_id{};
    GrantId id{};
    Bytes bytes = 0;
  };

  // ledger_devices.cc: records, conditions and samples.
  Device& at(const DeviceId& id);
  void revoke(Device& device, const EndCause& ending);
  void note_use(Device& device);
  [[nodiscard]] Claim newcomer() const;

  // ledger.cc: the life of a grant.
  [[nodiscard]] std::vector<Device*> devices_of(const Grant& grant);
  [[nodiscard]] Grant draft(const Waiter& waiter, const Verdict& verdict, Instant now) const;
  Result<const Grant*> open_grant(const Waiter& waiter, const Verdict& verdict, Instant now);
  Grant& enter(Grant entering);
  void finish(GrantId id, const EndCause& ending);
  bool try_resize(const Growth& growth);

  // ledger_deadlines.cc: leases and the start gate.
  void set_deadline(Grant& grant, std::optional<Instant> Grant::*which, std::optional<Instant> to);
  [[nodiscard]] bool gates_are_free(const Grant& grant) const;
  void open_gates(Instant now);
  void leave_gate(Grant& grant, Gate to);

  // ledger_queue.cc: requests and waiters.
  Status repeat(const RequestLog::Entry& entry, const Request& request, const Waiter::Call& call,
                Instant now);
  [[nodiscard]] bool has_room_for(const Waiter& waiter) const;
  bool try_waiter(Waiter& waiter, Instant now);
  void enqueue(Waiter waiter);
  void store_place(Waiter& waiter);
  Queue::iterator dequeue(Queue::iterator place);
  void dismiss(const Waiter& waiter, const Refusal& refusal);
  void ask_for_samples(const Request& request);
  void serve(Instant now);

  // ledger_refusals.cc: the words and the arithmetic.
  [[nodiscard]] Refusal explain(const Request& request, const Verdict& verdict) const;
  [[nodiscard]] Refusal explain_growth(const Grant& grant, Bytes bytes,
                                       const Verdict& verdict) const;
  [[nodiscard]] std::string headline(const Request& request, const Verdict& verdict) const;
  static Refusal closing_refusal();
  static Verdict unstorable(const Error& error);

  const Limits limits_;
  LedgerListener& listener_;
  Devices devices_;
  std::map<GrantId, Grant> grants_;
  std::set<std::pair<ProcessId, GrantId>> by_process_;
  std::multiset<std::pair<Instant, GrantId>> deadlines_;
  std::set<GrantId> at_gate_;  // waiting or starting
  Queue queue_;
  std::unordered_map<CallId, Rank> calls_;
  std::deque<Growth> growths_;  // waiting for a sample
  std::optional<Instant> queue_deadline_;
  Instant rejoin_deadline_ = Instant::max();
  Quotas quotas_{limits_};
  RequestLog log_{limits_};
  Placement placement_{devices_, queue_, quotas_};
  std::uint64_t next_grant_;
  std::uint64_t next_arrival_;
  bool closed_ = false;
};

}  // namespace gpuadmit::core
