#include "core/schedule/intake.h"

#include "core/base/check.h"
#include "core/schedule/resolve.h"

namespace gpuadmit::core {
namespace {

// A preempted grant's place is no way to get more than it had.
bool keeps_place(const Grant& old, const Request& request) {
  const Request& before = old.request;
  return (old.recall ? old.recall->preempts : before.preemptible && !old.idle) && !old.must_end() &&
         request.preemptible && request.priority == before.priority &&
         request.min_bytes <= before.min_bytes && request.max_bytes <= before.max_bytes &&
         request.gpu_count <= before.gpu_count;
}

Request request_to_resize(const Grant& grant, Bytes bytes) {
  Request request = grant.request;
  request.min_bytes = request.max_bytes = bytes;
  request.request_id.clear();
  request.refuse_deadlock = request.spares_equals = false;
  request.devices.clear();
  for (const GrantDevice& part : grant.devices) {
    request.devices.push_back(part.device);
  }
  return request;
}

}  // namespace

Status Intake::acquire(const Waiter::Call& call, Request request, Instant now) {
  if (request.dry_run) {
    request.request_id.clear();
  }
  if (const RequestLog::Entry* entry = log_.find(request.asker_uid(), request.request_id);
      entry != nullptr && !scheduler_.closed()) {
    return repeat(*entry, request, call);
  }
  if (request.adopt) {
    keep_to_adopted_devices(scheduler_.snapshot().devices, request);
  }
  keep_within_enclosing_priority(request);
  Waiter waiter{.request = std::move(request), .calls = {call}};
  take_place_of_requeued(waiter);
  scheduler_.arrive(std::move(waiter), now);
  return Done{};
}

// Otherwise two preemptible commands could preempt each other for ever, each through a request that
// it makes at the default priority.
void Intake::keep_within_enclosing_priority(Request& request) const {
  for (const ProcessId& ancestor : request.ancestors) {
    for (const Grant* grant : grants_.all_of(ancestor)) {
      if (const Request& outer = grant->request; outer.encloses_command && outer.preemptible) {
        request.priority = std::min(request.priority, outer.priority);
      }
    }
  }
}

void Intake::take_place_of_requeued(Waiter& waiter) {
  Request& request = waiter.request;
  if (request.requeues.empty() || request.dry_run || scheduler_.closed()) {
    return;
  }
  const Result<GrantId> id = parse_grant_id(request.requeues);
  const Grant* old = id ? grants_.find(*id) : nullptr;
  request.spares_equals = old == nullptr || !keeps_place(*old, request);
  if (old != nullptr) {
    waiter.arrival = request.spares_equals ? Arrival{} : old->arrival;
    grants_.end(old->id, {EndReason::kReleased});
    scheduler_.note_change();
  }
}

Status Intake::resize(const Waiter::Call& call, GrantId id, Bytes bytes, Instant now) {
  const Grant* grant = grants_.find(id);
  Waiter waiter{.grows = id, .calls = {call}};
  if (grant != nullptr && !grant->lingers() && !scheduler_.closed()) {
    waiter.request = request_to_resize(*grant, bytes);
    const bool wants_bytes = bytes > grant->bytes || (bytes == grant->bytes && call.waits);
    if (wants_bytes && grants_.set_idle(id, std::nullopt)) {
      scheduler_.note_change();
      scheduler_.serve(now);
    }
    const auto& growths = scheduler_.queue().growths();
    if (const auto other = growths.find(id); other != growths.end()) {
      if (other->second->request.min_bytes == bytes) {
        return scheduler_.join(other->second->arrival, call);
      }
      scheduler_.dismiss(other->second->arrival,
                         {RefusalReason::kWaitElapsed, true,
                          cat("a resize of grant ", format_grant_id(id), " to ", format_size(bytes),
                              " took the place of this one")});
    }
  }
  scheduler_.arrive(std::move(waiter), now);
  return Done{};
}

Status Intake::repeat(const RequestLog::Entry& entry, const Request& request,
                      const Waiter::Call& call) {
  if (entry.fingerprint != request.fingerprint) {
    return invalid("request_id: ", quote(request.request_id),
                   " was first used with other parameters");
  }
  if (const GrantId* id = std::get_if<GrantId>(&entry.outcome)) {
    if (const Grant* live = grants_.find(*id); live != nullptr && !live->lingers()) {
      listener_.granted(call.id, *live, false);
    } else {
      listener_.refused(call.id, request, {ended_refusal(grants_, log_, *id)});
    }
    return Done{};
  }
  return scheduler_.join(std::get<Arrival>(entry.outcome), call);
}

}  // namespace gpuadmit::core
