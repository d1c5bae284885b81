#include "daemon/coordinator/messages.h"

#include "daemon/base/loop.h"
#include "daemon/usage/holder_use.h"
#include "proto/convert.h"
#include "proto/fields.h"

namespace gpuadmit::daemon {
namespace {

static_assert(static_cast<int>(core::GrantState::kTimedOut) == v1::Grant::TIMED_OUT);
static_assert(static_cast<int>(core::WaiterState::kRecalling) == v1::Waiter::RECALLING);
static_assert(static_cast<int>(core::RecallCause::kAsked) == v1::Recall::ASKED);

template <class Span>
std::uint64_t whole_ms(Span span) {
  return static_cast<std::uint64_t>(std::max(std::chrono::floor<Duration>(span), {}).count());
}

// What grants and waiters have in common.
template <class Message>
void fill_request(const core::Request& request, Message& out) {
  out.set_label(request.label);
  out.set_uid(request.owner.uid);
  out.set_user(request.owner.user);
  if (request.process) {
    out.set_pid(request.process->pid);
  }
  out.set_process_name(request.process_name);
  if (request.pods.empty()) {
    out.set_cgroup(request.cgroup);
  }
  out.mutable_pods()->Add(request.pods.begin(), request.pods.end());
  out.set_request_id(request.request_id);
  out.set_priority(request.priority);
}

void fill_yielding(const core::Grant& grant, v1::Grant& out) {
  out.set_preemptible(grant.request.preemptible);
  out.set_grace_ms(whole_ms(grant.request.grace()));
  out.set_linger_ms(grant.request.linger_ms);
  if (grant.lingers()) {
    out.set_lingers_for_ms(whole_ms(grant.state_deadline - now()));
  }
  if (grant.idle) {
    *out.mutable_idle() = to_api(*grant.idle);
  }
  out.set_recall_count(grant.recall_count);
  GPUADMIT_PUT(out, grant.request, max_time_ms);
  GPUADMIT_PUT(out, grant.request, yield_when_idle_ms);
  if (const auto& recall = grant.recall) {
    v1::Recall& shown = *out.mutable_recall();
    shown.set_keep_bytes(recall->keep_bytes);
    shown.set_deadline_unix_ms(unix_ms(recall->deadline));
    shown.set_deadline_in_ms(whole_ms(recall->deadline - now()));
    *shown.mutable_waiter() = waiter_to_api(recall->waiter);
    shown.set_preempts(recall->preempts);
    shown.set_cause(static_cast<v1::Recall::Cause>(recall->cause));
    shown.set_late(grant.late() && !grant.ended());
  }
}

}  // namespace

v1::Use waiter_to_api(const Use& waiter) {
  v1::Use out = to_api(waiter);
  out.clear_kind();
  return out;
}

std::uint64_t unix_ms(core::Instant instant) {
  // The two clocks are never read at quite the same time. Small changes in their distance are
  // ignored, so that one instant always gives one time.
  constexpr Duration kNoise{50};
  static Duration boot{};
  const auto seen = std::chrono::floor<Duration>(
      std::chrono::system_clock::now().time_since_epoch() - now().time_since_epoch());
  boot = std::chrono::abs(seen - boot) > kNoise ? seen : boot;
  return whole_ms(boot) + whole_ms(instant.time_since_epoch());
}

void fill(const core::Ledger& ledger, const core::Grant& grant, v1::Grant& out) {
  const core::Request& request = grant.request;
  fill_request(request, out);
  out.set_id(request.dry_run ? "" : core::format_grant_id(grant.id));
  out.set_cgroup_seen(request.cgroup_inode != 0);
  out.set_bytes(grant.bytes);
  for (const core::GrantDevice& part : grant.devices) {
    v1::GrantDevice& device = *out.add_devices();
    device.set_uuid(part.device);
    device.set_lane(part.lane);
    device.set_device_health_generation(part.generation);
    if (const core::Grant* other = usage::use_shown_in(ledger, grant, part)) {
      device.set_use_shown_in(core::format_grant_id(other->id));
    } else {
      device.set_used_bytes(part.used_bytes);
      device.set_peak_bytes(part.peak_bytes);
      device.set_overrun_bytes(ledger.device(part.device)->account.overrun(grant.holder()));
    }
    const core::Record& record = *ledger.device(part.device)->record;
    device.set_device_ordinal(record.device_ordinal);
    device.set_visible_bytes(record.facts.visible_bytes);
  }
  out.set_processes(request.processes);
  out.set_streams(request.streams);
  out.set_created_unix_ms(unix_ms(grant.created));
  if (request.ttl) {
    out.set_ttl_ms(whole_ms(*request.ttl));
    out.set_expires_in_ms(
        grant.lease_deadline == core::kNever ? 0 : whole_ms(grant.lease_deadline - now()));
  }
  out.set_overdue(grant.overdue());
  if (grant.limit.bytes > 0) {
    out.set_limit_bytes(grant.limit.bytes);
  }
  out.set_enforced(grant.limit.attached);
  fill_yielding(grant, out);
  if (const std::optional<core::Instant> used_at = ledger.used_at(grant, now())) {
    out.set_idle_for_ms(whole_ms(now() - std::min(*used_at, now())));
  }
  if (grant.ended()) {
    *out.mutable_ending() = to_api(ending_of(grant.end_cause));
  } else {
    out.set_gate(grant.lingers() ? v1::Grant::NONE : static_cast<v1::Grant::Gate>(grant.state));
  }
}

void fill_ended(const core::Ledger& ledger, core::GrantId id, v1::Grant& out) {
  out.set_id(core::format_grant_id(id));
  out.mutable_ending()->set_message("it ended too long ago for the daemon to know why");
  if (const core::EndedGrant* ended = ledger.requests().ended(id)) {
    *out.mutable_ending() = to_api(ending_of(ended->ending));
  }
}

void fill(const core::Ledger& ledger, const core::Waiter& waiter, v1::Waiter& out) {
  const core::Request& request = waiter.request;
  fill_request(request, out);
  out.set_bytes(request.min_bytes);
  out.set_id(core::format_waiter_id(waiter.arrival));
  out.set_max_bytes(request.max_bytes);
  out.set_gpu_count(request.gpu_count);
  out.mutable_device_uuids()->Add(request.devices.begin(), request.devices.end());
  out.set_waited_ms(whole_ms(now() - waiter.since));
  out.set_grant_id(waiter.grows ? core::format_grant_id(*waiter.grows) : "");
  out.set_state(static_cast<v1::Waiter::State>(ledger.state_of(waiter)));
  if (const auto left = steps_aside_in(waiter, ledger.limits(), now());
      left && out.state() == v1::Waiter::HOLDING) {
    out.set_steps_aside_in_ms(whole_ms(*left));
  }
}

void fill(const core::DetailedRefusal& refusal, v1::Refusal& out) {
  out = to_api(refusal);
  for (const Use& use : refusal.would_recall) {
    *out.add_would_recall() = to_api(use);
  }
  if (const auto& ahead = refusal.waiter_ahead) {
    v1::WaiterAhead& named = *out.mutable_waiter_ahead();
    *named.mutable_waiter() = waiter_to_api(ahead->waiter);
    for (const Use& use : ahead->blocking_grants) {
      *named.add_blocking_grants() = to_api(use);
    }
    if (ahead->steps_aside_in) {
      named.set_steps_aside_in_ms(whole_ms(*ahead->steps_aside_in));
    }
  }
}

}  // namespace gpuadmit::daemon
