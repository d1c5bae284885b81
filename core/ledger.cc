#include "core/ledger.h"

#include "core/base/check.h"
#include "core/schedule/blockers.h"

namespace gpuadmit::core {

Ledger::Ledger(Limits limits, std::uint64_t backend_generation, LedgerListener& listener)
    : limits_(std::move(limits)),
      listener_(listener),
      grants_(devices_, log_, backend_generation, listener),
      scheduler_(devices_, grants_, log_, limits_, listener) {}

void Ledger::set_limits(Limits limits) {
  limits_ = std::move(limits);
  scheduler_.note_change();
}

void Ledger::set_record(const DeviceId& id, std::shared_ptr<const Record> record,
                        const std::string& why) {
  if (device(id) == nullptr) {
    devices_.emplace_back(std::make_unique<Device>())->id = id;
  }
  Device& device = device_at(devices_, id);
  if (device.record &&
      device.record->device_health_generation != record->device_health_generation) {
    revoke(id, {EndReason::kDeviceReset, why});
  }
  device.record = record;
  device.account.set_record(std::move(record));
  std::ranges::stable_sort(devices_, {},
                           [](const auto& one) { return one->record->device_ordinal; });
  scheduler_.note_change();
}

void Ledger::set_condition(const DeviceId& id, Condition condition) {
  Device& device = device_at(devices_, id);
  if (device.condition == condition) {
    return;
  }
  device.condition = std::move(condition);
  if (device.condition.health == Health::kFaulted) {
    revoke(id, {EndReason::kDeviceFaulted, device.condition.cause});
  }
  scheduler_.note_change();
}

void Ledger::set_users(const DeviceId& id, Users users) {
  device_at(devices_, id).users = std::move(users);
  scheduler_.note_change();
}

void Ledger::revoke(const DeviceId& id, const EndCause& cause) {
  for (const Device& device = device_at(devices_, id); !device.holders.empty();) {
    end(device.holders.begin()->second.front()->id, cause);
  }
}

void Ledger::remove_device(const DeviceId& id) {
  invariant(device_at(devices_, id).holders.empty(), "a device with grants stays");
  std::erase_if(devices_, [&](const auto& device) { return device->id == id; });
  scheduler_.note_change();
}

std::uint64_t Ledger::begin_sample(const DeviceId& id) {
  return device_at(devices_, id).account.begin_sample();
}

// A sample that shows nothing new costs no pass over the queue.
void Ledger::apply_sample(const DeviceId& id, const Sample& sample) {
  Device& device = device_at(devices_, id);
  std::vector<Use> news;
  if (device.account.apply(sample, news, device.cgroups())) {
    scheduler_.note_change();
  }
  for (const Use& use : news) {
    listener_.noticed(device, use);
  }
  if (grants_.note_use(device, sample.active_pids, sample.taken)) {
    scheduler_.note_change();
  }
}

void Ledger::restore(Grant grant) {
  // A crash can fall between the write of a successor and that of its predecessor's end.
  for (const Grant* old : grants_.yielding().lingering(grant.request.label)) {
    if (old->seniority() == grant.origin) {
      end(old->id, {EndReason::kProcessExited});
    }
  }
  grants_.insert(std::move(grant));
  scheduler_.note_change();
}

void Ledger::restore(const DeviceId& id, const std::vector<Attribution>& attributions,
                     Bytes use_without_holders) {
  device_at(devices_, id).account.restore(attributions, use_without_holders);
  scheduler_.note_change();
}

void Ledger::restart_clocks(Instant now) {
  grants_.restart_clocks(now);
  scheduler_.let_rejoin(now);
}

Status Ledger::acquire(CallId call, Request request, Duration wait, Instant now) {
  const Waiter::Call asking = make_call(call, request.dry_run ? Duration{} : wait, now);
  return intake_.acquire(asking, std::move(request), now);
}

Status Ledger::resize(CallId call, GrantId id, Bytes bytes, Duration wait, Instant now) {
  return intake_.resize(make_call(call, wait, now), id, bytes, now);
}

void Ledger::abandon(GrantId id, Instant now) {
  if (const Grant* unheard = grant(id); unheard != nullptr && unheard->origin) {
    leave(id, {EndReason::kAbandoned}, now);
  } else {
    end(id, {EndReason::kAbandoned});
  }
}

void Ledger::take_back(GrantId id, std::vector<Waiter::Call> calls, Instant now) {
  const Grant& grant = grants().at(id);
  Waiter waiter{grant.request, grant.arrival, now, {now, id}, std::nullopt, std::move(calls)};
  // A successor that lingers again keeps its arrival, which no two may share.
  waiter.arrival = grant.origin ? Arrival{} : waiter.arrival;
  abandon(id, now);
  if (!waiter.calls.empty()) {
    scheduler_.put_back(std::move(waiter));
  }
}

std::optional<GrantId> Ledger::withdraw(std::uint32_t uid, const std::string& request_id) {
  const RequestLog::Entry* entry = log_.find(uid, request_id);
  if (entry == nullptr) {
    return std::nullopt;
  }
  if (const GrantId* id = std::get_if<GrantId>(&entry->outcome)) {
    return *id;
  }
  scheduler_.dismiss(std::get<Arrival>(entry->outcome),
                     {RefusalReason::kGrantEnded, false, "the request was withdrawn"});
  return std::nullopt;
}

void Ledger::end(GrantId id, const EndCause& cause) {
  grants_.end(id, cause);
  scheduler_.note_change();
}

void Ledger::leave(GrantId id, const EndCause& cause, Instant now) {
  grants_.leave(id, cause, now);
  scheduler_.note_change();
}

void Ledger::set_idle(GrantId id, std::optional<Idle> idle) {
  if (grants_.set_idle(id, idle)) {
    scheduler_.note_change();
  }
}

void Ledger::recall(GrantId id, const std::string& user, Instant now) {
  grants_.recall_to_end(id, RecallCause::kAsked, {.user = user, .name = "a request to stop"}, now);
  scheduler_.note_change();
}

void Ledger::report_allocated(GrantId id, std::uint64_t raises,
                              const std::vector<Bytes>& allocated) {
  const Grant& own = grants().at(id);
  for (std::size_t i = 0; i < own.devices.size(); ++i) {
    // What a holder allocates for its other grants may have escaped the count.
    if (Device& device = device_at(devices_, own.devices[i].device);
        device.holders.at(own.holder()).size() == 1) {
      device.terms_check.report(device.account, own.holder(), own.use(), raises, allocated.at(i));
    }
  }
}

void Ledger::process_exited(ProcessId process, Instant now) {
  if (grants_.has_any(process)) {
    grants_.leave_all_of(process, now);
    scheduler_.note_change();
  }
  scheduler_.process_exited(process);
}

void Ledger::advance(Instant now) {
  if (grants_.advance(now)) {
    scheduler_.note_change();
  }
  scheduler_.serve(now);
}

Instant Ledger::next_deadline() const {
  return std::min(grants_.next_deadline(), scheduler_.next_deadline());
}

void Ledger::postpone_deadlines(Duration by) {
  grants_.postpone_deadlines(by);
  scheduler_.postpone_deadlines(by);
}

std::set<ProcessId> Ledger::processes() const {
  std::set<ProcessId> all;
  const auto add = [&](const Request& request) {
    if (request.process) {
      all.insert(*request.process);
    }
  };
  for (const auto& [id, grant] : grants()) {
    add(grant.request);
  }
  for (const auto& [rank, waiter] : queue()) {
    add(waiter.request);
  }
  return all;
}

std::optional<Instant> Ledger::used_at(const Grant& grant, Instant now) const {
  return grants_.watched_since(grant, now) == kNever ? std::nullopt
                                                     : std::optional(grant.activity.used_at);
}

DeviceStatus Ledger::status(const Device& device, std::size_t most_uses) {
  return device.status({Lease{}}, most_uses);
}

Bytes Ledger::within_reach(const DeviceStatus& status) const {
  if (status.free_attempts == 0 || status.free_streams == 0) {
    return 0;
  }
  return most_that_passes(scheduler_.rule(), device_at(devices_, status.uuid),
                          status.available_bytes);
}

WaiterState Ledger::state_of(const Waiter& waiter) const {
  if (waiter.plan && !waiter.plan->yields.empty()) {
    return WaiterState::kRecalling;
  }
  if (scheduler_.rule().holds(waiter)) {
    return WaiterState::kHolding;
  }
  if (waits_for_itself(scheduler_.snapshot(), waiter)) {
    return WaiterState::kWaitingForItself;
  }
  return waiter.hold.stepped_aside ? WaiterState::kSteppedAside : WaiterState::kNotHolding;
}

std::vector<const Grant*> Ledger::waiting_for_each_other() const {
  return core::waiting_for_each_other(scheduler_.snapshot(), queue());
}

}  // namespace gpuadmit::core
