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

std::vector<const Grant*> GrantTable::all_of(ProcessId process) const {
  std::vector<const Grant*> found;
  for (auto one = by_process_.lower_bound({process, {}});
       one != by_process_.end() && one->first == process; ++one) {
    found.push_back(find(one->second));
  }
  return found;
}

Grant GrantTable::draft(const Request& request, Rank rank, const std::vector<Device*>& devices,
                        Bytes bytes, Instant now, const Grant* predecessor) const {
  Grant grant{next_id(), request, rank.arrival, bytes, {}, now};
  grant.turn = rank.turn;
  grant.activity.used_at = now;
  for (const Device* device : devices) {
    const std::uint32_t lane =
        predecessor == nullptr
            ? device->lanes.lowest()
            : std::ranges::find(predecessor->devices, device->id, &GrantDevice::device)->lane;
    grant.devices.push_back({device->id, device->record->device_ordinal, lane,
                             device->record->device_health_generation});
  }
  if (predecessor != nullptr) {
    grant.arrival = predecessor->arrival;
    grant.turn = predecessor->turn;
    grant.created = predecessor->created;
    grant.origin = predecessor->seniority();
  }
  grant.lease_deadline = request.ttl ? now + *request.ttl : kNever;
  if (request.gate_timeout) {
    const bool starts = gate_.is_free_for(grant);
    grant.state = starts ? GrantState::kStarting : GrantState::kAtGate;
    grant.state_deadline = starts ? now + *request.gate_timeout : kNever;
  }
  return grant;
}

Result<const Grant*> GrantTable::open(Grant draft, const Grant* predecessor) {
  GPUADMIT_TRY(listener_.store(draft, true));
  ++next_id_;
  if (predecessor != nullptr) {
    end(predecessor->id,
        {EndReason::kProcessExited, cat("grant ", format_grant_id(draft.id), " took it over")});
  }
  const Grant& opened = insert(std::move(draft));
  if (!opened.origin) {
    // First, or the charge would fade by the time since its user's last change.
    shares_.advance(opened.created);
    shares_.charge_start(opened.request.owner.uid, opened.bytes * opened.devices.size());
  }
  // What it adopts is a peak, and no later sample may show a higher one.
  if (std::ranges::any_of(opened.devices, [](const auto& part) { return part.peak_bytes > 0; })) {
    listener_.changed(opened, Change::kPeak);
  }
  return &opened;
}

Grant* GrantTable::live(GrantId id) {
  const auto found = grants_.find(id);
  return found == grants_.end() ? nullptr : &found->second;
}

// Charges the grant to its holder.
void GrantTable::attach(Grant& grant) {
  for (const GrantDevice& part : grant.devices) {
    device_at(devices_, part.device).add(grant);
  }
  if (grant.request.process) {
    by_process_.emplace(*grant.request.process, grant.id);
  }
}

void GrantTable::detach(Grant& grant) {
  for (const GrantDevice& part : grant.devices) {
    Device& device = device_at(devices_, part.device);
    device.remove(grant);
    // The peak is the holder's, so it outlasts the grant that showed it.
    if (Grant* heir = device.first_grant_of(grant.holder())) {
      raise_peak(device, *heir, part.peak_bytes);
    }
  }
  if (grant.request.process) {
    by_process_.erase({*grant.request.process, grant.id});
  }
}

const Grant& GrantTable::insert(Grant grant) {
  const GrantId id = grant.id;
  Grant& added = grants_.emplace_hint(grants_.end(), id, std::move(grant))->second;
  attach(added);
  ++counts_[added.request.owner.uid];
  shares_.add(added.request.owner.uid, added.bytes * added.devices.size());
  if (added.request.max_time_ms) {
    time_limits_.emplace(added.time_limit(), id);
  }
  enter_deadlines(added);
  gate_.note(added);
  yielding_.note(added);
  log_.remember(added.request, id);
  return added;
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
  } else {
    yielding_.note_yield(grant, devices_);
  }
  for (const GrantDevice& part : grant.devices) {
    Account& account = device_at(devices_, part.device).account;
    if (bytes > grant.bytes) {
      account.add({grant.holder()}, bytes - grant.bytes, 0);
    } else {
      account.hold_back({grant.holder(), grant.bytes - bytes}, 0);
    }
  }
  shares_.remove(grant.request.owner.uid, grant.bytes * grant.devices.size());
  shares_.add(grant.request.owner.uid, bytes * grant.devices.size());
  grant.bytes = bytes;
  listener_.changed(grant, Change::kResized);
  if (grant.recall && bytes <= grant.recall->keep_bytes) {
    end_recall(id);
  }
  return &grant;
}

// Nobody saw such a grant, so a retry of its request id deserves a new one.
void GrantTable::forget_if_abandoned(Request& request, const EndCause& cause) {
  if (cause.reason == EndReason::kAbandoned) {
    log_.forget(request);
    request.request_id.clear();
  }
}

void GrantTable::end(GrantId id, const EndCause& cause) {
  auto node = grants_.extract(id);
  if (node.empty()) {
    return;
  }
  Grant& grant = node.mapped();
  Request& request = grant.request;
  yielding_.note_yield(grant, devices_);
  detach(grant);
  --counts_[request.owner.uid];
  shares_.remove(request.owner.uid, grant.bytes * grant.devices.size());
  time_limits_.erase({grant.time_limit(), id});
  forget_if_abandoned(request, cause);
  set_deadline(grant, &Grant::lease_deadline, kNever);
  set_deadline(grant, &Grant::late_deadline, kNever);
  grant.end_cause = cause;
  if (grant.recall && cause.detail.empty()) {
    grant.end_cause.detail = cat("it was recalled for ", describe(grant.recall->waiter));
  }
  transition(grant, GrantEvent::kEnded);
  insert(EndedGrant{id, request.asker_uid(), request.request_id, request.fingerprint,
                    grant.end_cause});
}

// A lingering grant has no process. So what its holder left on the GPU is charged as an orphan's,
// and does not pass for the use of its successor.
void GrantTable::leave(GrantId id, const EndCause& cause, Instant now) {
  Grant* grant = live(id);
  if (grant == nullptr || grant->lingers()) {
    return;
  }
  Request& request = grant->request;
  if (request.linger_ms == 0 || grant->recall) {
    end(id, cause);
    return;
  }
  detach(*grant);
  forget_if_abandoned(request, cause);
  grant->former_pid = std::exchange(request.process, std::nullopt).value_or(ProcessId{}).pid;
  request.ancestors.clear();
  request.cgroup.clear();
  request.cgroup_inode = 0;
  request.ttl.reset();
  attach(*grant);
  set_deadline(*grant, &Grant::lease_deadline, kNever);
  grant->limit = {};
  if (grant->idle) {
    grant->idle = Idle{0, true, grant->idle->worth};
  }
  transition(*grant, GrantEvent::kHolderLeft, now + clamp_span(request.linger_ms));
}

void GrantTable::leave_all_of(ProcessId process, Instant now) {
  for (const Grant* grant : all_of(process)) {
    leave(grant->id, {EndReason::kProcessExited}, now);
  }
}

void GrantTable::mark_ready(GrantId id) {
  if (Grant* grant = live(id)) {
    transition(*grant, GrantEvent::kMarkedReady);
  }
}

void GrantTable::mark_failed(GrantId id) {
  if (Grant* grant = live(id)) {
    grant->failed = true;
  }
}

void GrantTable::report_limit(GrantId id, ReportedLimit limit, Bytes refused_bytes) {
  if (Grant* grant = live(id)) {
    limit.attached = limit.attached || grant->limit.attached;
    if (grant->limit != limit || refused_bytes > grant->refused_bytes) {
      grant->limit = limit;
      grant->refused_bytes = std::max(grant->refused_bytes, refused_bytes);
      listener_.changed(*grant, Change::kLimit);
    }
  }
}

void GrantTable::set_pods(GrantId id, std::vector<std::string> pods) {
  if (Grant* grant = live(id); grant != nullptr && grant->request.pods != pods) {
    grant->request.pods = std::move(pods);
    listener_.changed(*grant, Change::kCgroups);
  }
}

void GrantTable::see_cgroup(GrantId id, std::uint64_t inode) {
  if (Grant* grant = live(id)) {
    grant->request.cgroup_inode = inode;
    listener_.changed(*grant, Change::kCgroups);
  }
}

bool GrantTable::set_idle(GrantId id, std::optional<Idle> idle, bool for_lack_of_work) {
  Grant* grant = live(id);
  if (grant == nullptr) {
    return false;
  }
  if (idle && (idle->keep_bytes == 0 || grant->lingers())) {
    idle = Idle{0, true, idle->worth};
  }
  grant->activity.made_idle = for_lack_of_work;
  // Otherwise the next sample would make a holder idle again that has just said that it is busy.
  if (!idle && grant->request.yield_when_idle_ms) {
    grant->activity.used_at = kNever;
  }
  if (std::exchange(grant->idle, idle) == idle) {
    return false;
  }
  yielding_.note(*grant);
  listener_.changed(*grant, Change::kIdle);
  return true;
}

void GrantTable::recall(GrantId id, Recall recall) {
  Grant& grant = grants_.at(id);
  const std::optional<Recall>& old = grant.recall;
  const bool asks_anew = !old || old->keep_bytes != recall.keep_bytes ||
                         old->preempts != recall.preempts || old->cause != recall.cause;
  if (grant.must_end() || (!asks_anew && old->waiter_arrival == recall.waiter_arrival)) {
    return;
  }
  if (old) {
    recall.deadline = old->deadline;
  } else {
    set_deadline(grant, &Grant::late_deadline, recall.deadline + kLateAfter);
  }
  grant.recall_count += asks_anew ? 1 : 0;
  grant.recall = std::move(recall);
  yielding_.note(grant);
  listener_.changed(grant, Change::kRecalled);
  if (grant.lingers()) {
    end(id, {EndReason::kProcessExited});
  }
}

void GrantTable::recall_to_end(GrantId id, RecallCause cause, Use reason, Instant now) {
  Grant* grant = live(id);
  if (grant == nullptr || grant->must_end()) {
    return;
  }
  // A holder that was asked only to shrink has not had its grace to stop.
  if (grant->recall && grant->recall->keep_bytes > 0) {
    grant->recall.reset();
  }
  recall(id, {0, now + grant->request.grace(), {}, std::move(reason), true, cause});
}

void GrantTable::end_recall(GrantId id) {
  Grant& grant = grants_.at(id);
  grant.recall.reset();
  set_deadline(grant, &Grant::late_deadline, kNever);
  yielding_.note(grant);
  listener_.changed(grant, Change::kRecallEnded);
}

void GrantTable::transition(Grant& grant, GrantEvent event, Instant deadline) {
  if (const auto next = next_state(grant.state, event)) {
    grant.state = *next;
    set_deadline(grant, &Grant::state_deadline, deadline);
    gate_.note(grant);
    yielding_.note(grant);
    listener_.changed(grant, grant.ended()     ? Change::kEnded
                             : grant.lingers() ? Change::kLingers
                                               : Change::kGate);
  }
}

}  // namespace gpuadmit::core
