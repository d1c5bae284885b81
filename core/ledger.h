// The front of core/. It is handed the time and the samples, says when it next needs the time, and
// reports what it decides to a listener. Call advance() after each batch of events.
#pragma once

#include "core/schedule/intake.h"

namespace gpuadmit::core {

// A method may read the ledger, but not change it.
class LedgerListener : public GrantListener, public SchedulerListener {};

class Ledger {
 public:
  Ledger(Limits limits, std::uint64_t backend_generation, LedgerListener& listener);
  Ledger(const Ledger&) = delete;
  Ledger& operator=(const Ledger&) = delete;

  // Lower limits end no grant and dismiss no waiter that could still be served.
  void set_limits(Limits limits);

  // Devices. A new generation, or a fault, ends the device's grants.
  void set_record(const DeviceId& id, std::shared_ptr<const Record> record,
                  const std::string& why = "");
  void set_condition(const DeviceId& id, Condition condition);
  // It ends no grant.
  void set_users(const DeviceId& id, Users users);
  void revoke(const DeviceId& id, const EndCause& cause);
  void remove_device(const DeviceId& id);  // which has no grants
  std::uint64_t begin_sample(const DeviceId& id);
  void apply_sample(const DeviceId& id, const Sample& sample);

  // Recovery, after set_record and in this order.
  void restore(EndedGrant grant) { grants_.insert(std::move(grant)); }
  void restore(Grant grant);
  void restore(const DeviceId& id, const std::vector<Attribution>& attributions,
               Bytes use_without_holders = kMaxBytes);
  void restore(Waiter waiter) { scheduler_.restore(std::move(waiter)); }
  // When calls can come again: leases get one more TTL, lingering grants their time again, recalled
  // holders ten seconds at least, and waiters their time to rejoin.
  void restart_clocks(Instant now);

  // An error means that the call will get no answer.
  Status acquire(CallId call, Request request, Duration wait, Instant now);
  Status resize(CallId call, GrantId id, Bytes bytes, Duration wait, Instant now);
  void cancel(CallId call) { scheduler_.cancel(call); }
  // Ends a grant of which nobody has heard. A successor lingers again, if it asked to.
  void abandon(GrantId id, Instant now);
  // For a grant that turned out not to be stored: abandons it, and has its calls wait in its old
  // place.
  void take_back(GrantId id, std::vector<Waiter::Call> calls, Instant now);
  // Refuses the waiter with this request id, if there is one, and returns the id's grant.
  std::optional<GrantId> withdraw(std::uint32_t uid, const std::string& request_id);
  // These do nothing to a grant that has ended.
  void end(GrantId id, const EndCause& cause);
  // As end(), unless the grant asked to linger and is not recalled.
  void leave(GrantId id, const EndCause& cause, Instant now);
  // Without `idle`, its holder is busy.
  void set_idle(GrantId id, std::optional<Idle> idle);
  // Asks its holder to stop, in the name of that user.
  void recall(GrantId id, const std::string& user, Instant now);
  void renew(GrantId id, std::optional<Duration> ttl, Instant now) { grants_.renew(id, ttl, now); }
  void mark_ready(GrantId id) { grants_.mark_ready(id); }
  // Just before it is released. No decision rests on it.
  void mark_failed(GrantId id) { grants_.mark_failed(id); }
  void report_limit(GrantId id, ReportedLimit limit, Bytes refused_bytes = 0) {
    grants_.report_limit(id, limit, refused_bytes);
  }
  // What its limit has counted on each of its devices. No decision rests on it.
  void report_allocated(GrantId id, std::uint64_t raises, const std::vector<Bytes>& allocated);
  void set_pods(GrantId id, std::vector<std::string> pods) {
    grants_.set_pods(id, std::move(pods));
  }
  void see_cgroup(GrantId id, std::uint64_t inode) { grants_.see_cgroup(id, inode); }
  void process_exited(ProcessId process, Instant now);
  void dismiss(Arrival waiter, const Refusal& refusal) { scheduler_.dismiss(waiter, refusal); }

  // Acts on the deadlines that have come, moves the gate on, and serves the queue.
  void advance(Instant now);
  // Only serves the queue, for a time in which no lease or gate may run out.
  void serve(Instant now) { scheduler_.serve(now); }
  [[nodiscard]] Instant next_deadline() const;
  // advance() is due then too. Unlike a deadline, a time limit is never postponed.
  [[nodiscard]] Instant next_time_limit() const { return grants_.next_time_limit(); }
  // The daemon could not answer for this long. That counts against no lease, gate or hold. A wait
  // is timed by its caller too, and so still ends when it was meant to.
  void postpone_deadlines(Duration by);
  // Refuses every call from now on. Waiters keep their stored places.
  void close() { scheduler_.close(); }

  [[nodiscard]] const Limits& limits() const { return limits_; }
  [[nodiscard]] const Devices& devices() const { return devices_; }
  [[nodiscard]] const Device* device(const DeviceId& id) const { return find_device(devices_, id); }
  [[nodiscard]] const std::map<GrantId, Grant>& grants() const { return grants_.all(); }
  [[nodiscard]] const Grant* grant(GrantId id) const { return grants_.find(id); }
  // Those that are preemptible, idle or recalled.
  [[nodiscard]] const auto& recallable() const { return grants_.yielding().recallable(); }
  [[nodiscard]] Refusal ended_refusal(GrantId id) const {
    return core::ended_refusal(grants_, log_, id);
  }
  [[nodiscard]] const RequestLog& requests() const { return log_; }
  [[nodiscard]] const Waiters& queue() const { return scheduler_.queue().all(); }
  [[nodiscard]] const Waiter* waiter(Arrival id) const { return scheduler_.queue().find(id); }
  // What each user has been granted lately. It is counted whether or not fair share is on.
  FairShare& shares() { return grants_.shares(); }
  [[nodiscard]] const FairShare& shares() const { return grants_.shares(); }
  // When its holder last used its GPUs. Nothing where the driver cannot tell.
  [[nodiscard]] std::optional<Instant> used_at(const Grant& grant, Instant now) const;
  // The processes to which grants and waiters are bound.
  [[nodiscard]] std::set<ProcessId> processes() const;
  // Whether a grant with this id was ever made, by this daemon or perhaps by an earlier one.
  [[nodiscard]] bool may_have_issued(GrantId id) const { return id < grants_.next_id(); }
  // As a new holder would find it.
  [[nodiscard]] static DeviceStatus status(const Device& device, std::size_t most_uses);
  // What that holder would get of the status's available bytes, given attempts, streams and queue.
  [[nodiscard]] Bytes within_reach(const DeviceStatus& status) const;
  [[nodiscard]] WaiterState state_of(const Waiter& waiter) const;
  [[nodiscard]] std::vector<const Grant*> waiting_for_each_other() const;

 private:
  Limits limits_;
  LedgerListener& listener_;
  Devices devices_;
  RequestLog log_{limits_};
  GrantTable grants_;
  Scheduler scheduler_;
  Intake intake_{scheduler_, grants_, log_, listener_};
};

}  // namespace gpuadmit::core
