#include "core/grants/grant_table.h"

#include <utility>

#include "core/base/check.h"

namespace gpuadmit::core {

GrantTable::GrantTable(const Devices& devices, RequestLog& log, std::uint64_t backend_generation,
                       GrantListener& listener)
    : devices_(devices),
      log_(log),
      listener_(listener),
      next_id_((backend_generation << kCounterBits) + 1) {}

const Grant* GrantTable::find(GrantId id) const {
  const auto found = grants_.find(id);
  return found == grants_.end() ? nullptr : &found->second;
}

std::uint32_t GrantTable::count_of(std::uint32_t uid) const {
  const auto found = counts_.find(uid);
  return found == counts_.end() ? 0 : found->second;
}

bool GrantTable::has_any(ProcessId process) const {
  const auto first = by_process_.lower_bound({process, {}});
  return first != by_process_.end() && first->first == process;
}

Grant GrantTable::draft(const Request& request, Arrival arrival,
                        const std::vector<Device*>& devices, Bytes bytes, Instant now) const {
  Grant grant{next_id(), request, arrival, bytes, {}, now};
  for (const Device* device : devices) {
    grant.devices.push_back({device->id, device->record->device_ordinal, device->lanes.lowest(),
                             device->record->device_health_generation});
  }
  grant.lease_deadline = request.ttl ? now + *request.ttl : kNever;
  if (request.gate_timeout) {
    const bool starts = gate_.is_free_for(grant);
    grant.state = starts ? GrantState::kStarting : GrantState::kAtGate;
    grant.state_deadline = starts ? now + *request.gate_timeout : kNever;
  }
  return grant;
}

Result<const Grant*> GrantTable::open(Grant draft) {
  GPUADMIT_TRY(listener_.store(draft, true));
  ++next_id_;
  return &insert(std::move(draft));
}

const Grant& GrantTable::insert(Grant grant) {
  const GrantId id = grant.id;
  Grant& live = grants_.emplace_hint(grants_.end(), id, std::move(grant))->second;
  for (const GrantDevice& part : live.devices) {
    device_at(devices_, part.device).add(live);
  }
  ++counts_[live.request.owner.uid];
  if (live.request.process) {
    by_process_.emplace(*live.request.process, id);
  }
  for (const Instant deadline : {live.lease_deadline, live.state_deadline}) {
    if (deadline != kNever) {
      deadlines_.emplace(deadline, id);
    }
  }
  gate_.note(live);
  log_.remember(live.request, id);
  return live;
}

void GrantTable::insert(EndedGrant grant) {
  for (const GrantId id : log_.add_ended(std::move(grant))) {
    listener_.forgotten(id);
  }
}

Result<const Grant*> GrantTable::resize(GrantId id, Bytes bytes) {
  Grant& grant = grants_.at(id);
  if (bytes == grant.bytes) {
    return &grant;
  }
  if (bytes > grant.bytes) {
    Grant grown = grant;
    grown.bytes = bytes;
    GPUADMIT_TRY(listener_.store(grown, false));
  }
  for (const GrantDevice& part : grant.devices) {
    Account& account = device_at(devices_, part.device).account;
    if (bytes > grant.bytes) {
      account.add({grant.holder()}, bytes - grant.bytes, 0);
    } else {
      account.hold_back({grant.holder(), grant.bytes - bytes}, 0);
    }
  }
  grant.bytes = bytes;
  listener_.changed(grant, Change::kResized);
  return &grant;
}

void GrantTable::end(GrantId id, const EndCause& cause) {
  auto node = grants_.extract(id);
  if (node.empty()) {
    return;
  }
  Grant& grant = node.mapped();
  Request& request = grant.request;
  for (const GrantDevice& part : grant.devices) {
    Device& device = device_at(devices_, part.device);
    device.remove(grant);
    // The peak is the holder's, so it outlasts the grant that showed it.
    if (Grant* heir = device.first_grant_of(grant.holder())) {
      raise_peak(device, *heir, part.peak_bytes);
    }
  }
  --counts_[request.owner.uid];
  if (request.process) {
    by_process_.erase({*request.process, id});
  }
  if (cause.reason == EndReason::kAbandoned) {
    // Nobody saw this grant, so a retry of its request id deserves a new one.
    log_.forget(request);
    request.request_id.clear();
  }
  set_deadline(grant, &Grant::lease_deadline, kNever);
  grant.end_cause = cause;
  transition(grant, GrantEvent::kEnded);
  insert(EndedGrant{id, request.asker_uid(), request.request_id, request.fingerprint, cause});
}

void GrantTable::end_all_of(ProcessId process) {
  while (has_any(process)) {
    end(by_process_.lower_bound({process, {}})->second, {EndReason::kProcessExited});
  }
}

void GrantTable::renew(GrantId id, std::optional<Duration> ttl, Instant now) {
  const auto found = grants_.find(id);
  if (found == grants_.end() || (!ttl && !found->second.request.ttl)) {
    return;
  }
  Grant& grant = found->second;
  const bool differs = grant.overdue() || (ttl && ttl != grant.request.ttl);
  grant.request.ttl = ttl ? ttl : grant.request.ttl;
  set_deadline(grant, &Grant::lease_deadline, now + grant.request.ttl.value());
  if (differs) {
    listener_.changed(grant, Change::kLease);
  }
}

void GrantTable::mark_ready(GrantId id) {
  if (const auto found = grants_.find(id); found != grants_.end()) {
    transition(found->second, GrantEvent::kMarkedReady);
  }
}

void GrantTable::report_limit(GrantId id, ReportedLimit limit) {
  if (const auto found = grants_.find(id); found != grants_.end()) {
    limit.attached = limit.attached || found->second.limit.attached;
    if (std::exchange(found->second.limit, limit) != limit) {
      listener_.changed(found->second, Change::kLimit);
    }
  }
}

void GrantTable::transition(Grant& grant, GrantEvent event, Instant deadline) {
  if (const auto next = next_state(grant.state, event)) {
    grant.state = *next;
    set_deadline(grant, &Grant::state_deadline, deadline);
    gate_.note(grant);
    listener_.changed(grant, grant.ended() ? Change::kEnded : Change::kGate);
  }
}

void GrantTable::set_deadline(Grant& grant, Instant Grant::*which, Instant to) {
  if (const Instant from = std::exchange(grant.*which, to); from != kNever) {
    deadlines_.erase(deadlines_.find({from, grant.id}));
  }
  if (to != kNever) {
    deadlines_.emplace(to, grant.id);
  }
}

void GrantTable::raise_peak(const Device& device, Grant& grant, Bytes bytes) {
  if (Bytes& peak = device.part_of(grant).peak_bytes; bytes > peak) {
    peak = bytes;
    listener_.changed(grant, Change::kPeak);
  }
}

void GrantTable::note_use(Device& device) {
  std::set<Holder> overrunning;
  for (const auto& [holder, grants] : device.holders) {
    const Bytes used = device.account.measured(holder);
    for (Grant* grant : grants) {
      device.part_of(*grant).used_bytes = used;
    }
    raise_peak(device, *grants.front(), used);
    if (device.account.overrun(holder) > 0) {
      overrunning.insert(holder);
      if (!device.overrunning.contains(holder)) {
        listener_.noticed(device, device.overrun_of(holder));
        listener_.changed(*grants.front(), Change::kOverrun);
      }
    }
  }
  device.overrunning = std::move(overrunning);
}

bool GrantTable::advance(Instant now) {
  const std::size_t before = grants_.size();
  while (next_deadline() <= now) {
    const auto [due, id] = *deadlines_.begin();
    Grant& grant = grants_.at(id);
    if (grant.state_deadline == due) {
      transition(grant, GrantEvent::kGateTimedOut);
    } else if (grant.request.process) {
      // Its process lives, so its bytes are still in use, whatever the lease says.
      set_deadline(grant, &Grant::lease_deadline, kNever);
      listener_.changed(grant, Change::kOverdue);
    } else {
      end(id, {EndReason::kLeaseExpired});
    }
  }
  for (Grant* grant : gate_.take_due()) {
    transition(*grant, GrantEvent::kGateOpened, now + grant->request.gate_timeout.value());
  }
  return grants_.size() != before;
}

Instant GrantTable::next_deadline() const {
  return deadlines_.empty() ? kNever : deadlines_.begin()->first;
}

void GrantTable::postpone_deadlines(Duration by) {
  for (auto& [id, grant] : grants_) {
    for (const auto which : {&Grant::lease_deadline, &Grant::state_deadline}) {
      set_deadline(grant, which, postponed(grant.*which, by));
    }
  }
}

}  // namespace gpuadmit::core
