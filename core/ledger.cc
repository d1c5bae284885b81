// The life of a grant: its start, its size and its end.
#include "core/ledger.h"

#include <algorithm>
#include <utility>

#include "core/base/check.h"

namespace gpuadmit::core {
namespace {

// So that one holder cannot pile up calls while the probe is slow.
constexpr std::size_t kMostGrowthsPerGrant = 4;

}  // namespace

Ledger::Ledger(Limits limits, std::uint64_t backend_generation, LedgerListener& listener)
    : limits_(std::move(limits)),
      listener_(listener),
      next_grant_((backend_generation << kCounterBits) + 1),
      next_arrival_(next_grant_) {}

const Grant* Ledger::grant(GrantId id) const {
  const auto found = grants_.find(id);
  return found == grants_.end() ? nullptr : &found->second;
}

std::vector<Device*> Ledger::devices_of(const Grant& grant) {
  std::vector<Device*> devices;
  devices.reserve(grant.devices.size());
  for (const GrantDevice& part : grant.devices) {
    devices.push_back(&at(part.device));
  }
  return devices;
}

Result<const Grant*> Ledger::open_grant(const Waiter& waiter, const Verdict& verdict, Instant now) {
  Grant grant = draft(waiter, verdict, now);
  GPUADMIT_TRY(listener_.store(grant, true));
  ++next_grant_;
  Grant& entered = enter(std::move(grant));
  // Ask before the held-back bytes get in the way, so that the next request need not wait.
  for (Device* device : verdict.devices) {
    if (device->account.needs_new_sample() && device->account.mostly_held_back()) {
      listener_.wants_sample(*device);
    }
  }
  return &entered;
}

Grant Ledger::draft(const Waiter& waiter, const Verdict& verdict, Instant now) const {
  const Request& request = waiter.request;
  Grant grant{.id = GrantId{next_grant_},
              .request = request,
              .arrival = waiter.arrival,
              .bytes = verdict.bytes,
              .created = now};
  for (const Device* device : verdict.devices) {
    grant.devices.push_back({device->id, device->record->device_ordinal, device->lanes.lowest(),
                             device->record->device_health_generation});
  }
  if (request.ttl) {
    grant.lease_deadline = now + *request.ttl;
  }
  if (request.gate_timeout) {
    grant.gate = gates_are_free(grant) ? Gate::kStarting : Gate::kWaiting;
    if (grant.gate == Gate::kStarting) {
      grant.gate_deadline = now + *request.gate_timeout;
    }
  }
  return grant;
}

Grant& Ledger::enter(Grant entering) {
  const GrantId id = entering.id;
  Grant& grant = grants_.emplace_hint(grants_.end(), id, std::move(entering))->second;
  const Request& request = grant.request;
  const HolderId holder = holder_of(request, id);
  for (GrantDevice& part : grant.devices) {
    Device& device = at(part.device);
    device.grants.emplace_hint(device.grants.end(), id, &grant);
    device.lanes.take(part.lane);
    device.streams += request.streams;
    device.account.add({holder, request.processes, request.adopt}, grant.bytes, 1);
    part.used_bytes = device.account.measured(holder);
    part.peak_bytes = std::max(part.peak_bytes, part.used_bytes);
  }
  Quotas::Usage& usage = quotas_.of(request.owner.uid);
  usage.bytes += grant.bytes * grant.devices.size();
  ++usage.grants;
  if (request.process) {
    by_process_.emplace(*request.process, id);
  }
  for (const auto& deadline : {grant.lease_deadline, grant.gate_deadline}) {
    if (deadline) {
      deadlines_.emplace(*deadline, id);
    }
  }
  if (grant.gate == Gate::kWaiting || grant.gate == Gate::kStarting) {
    at_gate_.insert(id);
  }
  log_.remember(request, id);
  return grant;
}

void Ledger::finish(GrantId id, const EndCause& ending) {
  const auto found = grants_.find(id);
  Grant& grant = found->second;
  const Request& request = grant.request;
  for (const GrantDevice& part : grant.devices) {
    Device& device = at(part.device);
    device.grants.erase(id);
    device.lanes.give_back(part.lane);
    device.streams -= request.streams;
    device.account.hold_back(share_of(grant), 1);
  }
  Quotas::Usage& usage = quotas_.of(request.owner.uid);
  usage.bytes -= grant.bytes * grant.devices.size();
  --usage.grants;
  if (request.process) {
    by_process_.erase({*request.process, id});
  }
  set_deadline(grant, &Grant::lease_deadline, std::nullopt);
  set_deadline(grant, &Grant::gate_deadline, std::nullopt);
  at_gate_.erase(id);
  if (ending.reason == EndReason::kAbandoned) {
    // Nobody saw this grant, so a retry of its request id deserves a new one.
    log_.forget(request);
    grant.request.request_id.clear();
  }
  grant.ending = ending;
  listener_.changed(grant, Change::kEnded);
  restore(EndedGrant{id, request.owner.uid, request.request_id, request.fingerprint, ending});
  grants_.erase(found);
}

void Ledger::restore(EndedGrant grant) {
  for (const GrantId id : log_.add_ended(std::move(grant))) {
    listener_.forgotten(id);
  }
}

void Ledger::restore(Grant grant) { enter(std::move(grant)); }

void Ledger::end(GrantId id, const EndCause& ending, Instant now) {
  if (grants_.contains(id)) {
    finish(id, ending);
    serve(now);
  }
}

void Ledger::process_exited(ProcessId process, Instant now) {
  for (auto bound = by_process_.lower_bound({process, {}});
       bound != by_process_.end() && bound->first == process;) {
    finish((bound++)->second, {EndReason::kProcessExited});
  }
  for (auto place = queue_.begin(); place != queue_.end();) {
    if (place->second.request.process != process) {
      ++place;
      continue;
    }
    dismiss(place->second, {RefusalReason::kGrantEnded, false,
                            cat("process ", process.pid, " exited while its request waited")});
    place = dequeue(place);
  }
  serve(now);
}

std::set<ProcessId> Ledger::processes() const {
  std::set<ProcessId> all;
  for (const auto& [process, id] : by_process_) {
    all.insert(all.end(), process);
  }
  for (const auto& [rank, waiter] : queue_) {
    if (waiter.request.process) {
      all.insert(*waiter.request.process);
    }
  }
  return all;
}

Status Ledger::resize(CallId call_id, GrantId id, Bytes bytes, Instant now) {
  if (static_cast<std::size_t>(std::ranges::count(growths_, id, &Growth::id)) >=
      kMostGrowthsPerGrant) {
    return failure(ErrorCode::kLimitReached, kMostGrowthsPerGrant,
                   " resizes of this grant are under way already");
  }
  growths_.push_back({call_id, id, bytes});
  serve(now);
  return Done{};
}

// Returns whether the call has been answered.
bool Ledger::try_resize(const Growth& growth) {
  const auto found = grants_.find(growth.id);
  if (found == grants_.end() || closed_) {
    listener_.refused(growth.call_id, {}, closed_ ? closing_refusal() : ended_refusal(growth.id));
    return true;
  }
  Grant& grant = found->second;
  const HolderId holder = holder_of(grant.request, grant.id);
  if (growth.bytes > grant.bytes) {
    Verdict verdict = placement_.decide_growth(grant, devices_of(grant), growth.bytes);
    if (verdict.needs_sample) {
      ask_for_samples(grant.request);
      return false;
    }
    if (verdict.granted()) {
      Grant grown = grant;
      grown.bytes = growth.bytes;
      if (const Status stored = listener_.store(grown, false); !stored) {
        verdict = unstorable(stored.error());
      }
    }
    if (!verdict.granted()) {
      listener_.refused(growth.call_id, grant.request,
                        explain_growth(grant, growth.bytes, verdict));
      return true;
    }
  }
  if (growth.bytes != grant.bytes) {
    for (Device* device : devices_of(grant)) {
      if (growth.bytes > grant.bytes) {
        device->account.add({holder}, growth.bytes - grant.bytes, 0);
      } else {
        device->account.hold_back({holder, grant.bytes - growth.bytes}, 0);
      }
    }
    Bytes& held = quotas_.of(grant.request.owner.uid).bytes;
    held = held - grant.bytes * grant.devices.size() + growth.bytes * grant.devices.size();
    grant.bytes = growth.bytes;
    listener_.changed(grant, Change::kResized);
  }
  listener_.granted(growth.call_id, grant, false);
  return true;
}

}  // namespace gpuadmit::core
