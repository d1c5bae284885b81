#include "daemon/store/grant_rows.h"

#include <algorithm>

#include "daemon/store/process_row.h"
#include "proto/convert.h"
#include "proto/fields.h"

// clang-format off
#define GPUADMIT_REQUEST_FIELDS(X) \
  X(process_name) X(adopt) X(min_bytes) X(max_bytes) X(gpu_count) X(processes) X(streams) \
  X(priority) X(pack) X(label) X(request_id) X(fingerprint) X(spares_equals) X(cgroup_inode)
#define GPUADMIT_GRANT_DEVICE_FIELDS(X) X(device) X(ordinal) X(lane) X(generation) X(peak_bytes)
// clang-format on

namespace gpuadmit::store {
namespace {

std::int64_t ms_of(core::Instant instant) {
  return std::chrono::duration_cast<Duration>(instant.time_since_epoch()).count();
}
core::Instant instant_of(std::int64_t ms) { return core::Instant(Duration(ms)); }

void put(const core::Request& in, state::Request& out) {
  out.set_uid(in.owner.uid);
  out.set_user(in.owner.user);
  out.set_contained(in.owner.contained);
  out.mutable_groups()->Add(in.owner.groups.begin(), in.owner.groups.end());
  if (in.process) {
    *out.mutable_process() = to_row(*in.process);
  }
  for (const core::ProcessId& ancestor : in.ancestors) {
    *out.add_ancestors() = to_row(ancestor);
  }
  GPUADMIT_PUT(out, in, admin_uid);
  *out.mutable_later_fields() = later_fields_of(in);
  out.mutable_devices()->Add(in.devices.begin(), in.devices.end());
  out.mutable_pods()->Add(in.pods.begin(), in.pods.end());
  if (in.min_capability) {
    out.set_min_capability(format_capability(*in.min_capability));
  }
  if (in.gate_timeout) {
    out.set_gate_timeout_ms(in.gate_timeout->count());
  }
  if (in.ttl) {
    out.set_ttl_ms(in.ttl->count());
  }
  GPUADMIT_REQUEST_FIELDS(GPUADMIT_SET)
}

core::Request get(const state::Request& in) {
  core::Request out{
      .owner = {in.uid(), in.user(), in.contained(), {in.groups().begin(), in.groups().end()}},
      .pods = {in.pods().begin(), in.pods().end()},
      .devices = {in.devices().begin(), in.devices().end()}};
  if (in.has_process()) {
    out.process = from_row(in.process());
  }
  for (const state::Process& ancestor : in.ancestors()) {
    out.ancestors.push_back(from_row(ancestor));
  }
  GPUADMIT_READ_IF(admin_uid)
  read_later_fields(in.later_fields(), out);
  if (in.has_min_capability()) {
    const auto capability = parse_capability(in.min_capability());
    out.min_capability = capability ? *capability : Capability{};
  }
  if (in.has_gate_timeout_ms()) {
    out.gate_timeout = Duration(in.gate_timeout_ms());
  }
  if (in.has_ttl_ms()) {
    out.ttl = Duration(in.ttl_ms());
  }
  GPUADMIT_REQUEST_FIELDS(GPUADMIT_READ)
  return out;
}

void put(const core::GrantDevice& in, state::Grant::GrantDevice& out) {
  GPUADMIT_GRANT_DEVICE_FIELDS(GPUADMIT_SET)
}
void get(const state::Grant::GrantDevice& in, core::GrantDevice& out) {
  GPUADMIT_GRANT_DEVICE_FIELDS(GPUADMIT_READ)
}

void put_yielding(const core::Grant& in, state::Grant& out) {
  if (in.idle) {
    *out.mutable_idle() = to_api(*in.idle);
  }
  out.set_recall_count(in.recall_count);
  out.set_former_pid(in.former_pid);
  out.set_idle_by_itself(in.activity.made_idle);
  if (const core::Activity& activity = in.activity;
      (activity.rests || activity.made_idle) && activity.used_at != core::kNever) {
    out.set_used_at_ms(ms_of(activity.used_at));
  }
  if (const auto& recall = in.recall) {
    state::Grant::Recall& row = *out.mutable_recall();
    row.set_keep_bytes(recall->keep_bytes);
    row.set_deadline_ms(ms_of(recall->deadline));
    row.set_waiter_arrival(static_cast<std::uint64_t>(recall->waiter_arrival));
    row.set_cause(static_cast<std::uint32_t>(recall->cause));
    *row.mutable_waiter() = to_api(recall->waiter);
    row.set_preempts(recall->preempts);
    row.set_late(in.late());
  }
}

void get_yielding(const state::Grant& in, core::Grant& out) {
  if (in.has_idle()) {
    out.idle = core::Idle{in.idle().keep_bytes(), in.idle().can_stop(), in.idle().worth()};
  }
  out.recall_count = in.recall_count();
  out.former_pid = in.former_pid();
  out.activity = {in.has_used_at_ms() ? instant_of(in.used_at_ms()) : core::kNever,
                  in.has_used_at_ms(), in.idle_by_itself()};
  if (const state::Grant::Recall& row = in.recall(); in.has_recall()) {
    out.recall = core::Recall{row.keep_bytes(),
                              instant_of(row.deadline_ms()),
                              core::Arrival{row.waiter_arrival()},
                              from_api(row.waiter()),
                              row.preempts(),
                              static_cast<core::RecallCause>(std::max(1U, row.cause()))};
    out.late_deadline = row.late() ? core::kNever : out.recall->deadline + core::kLateAfter;
  }
}

// No grant has the id 0.
std::uint64_t number_of(std::optional<core::GrantId> id) {
  return static_cast<std::uint64_t>(id.value_or(core::GrantId{}));
}
std::optional<core::GrantId> id_of(std::uint64_t number) {
  return number == 0 ? std::nullopt : std::optional(core::GrantId{number});
}

core::Grant live_grant(core::GrantId id, const state::Grant& in) {
  core::Grant out{.id = id,
                  .request = get(in.request()),
                  .arrival = core::Arrival{in.arrival()},
                  .bytes = in.bytes(),
                  .created = instant_of(in.created_ms()),
                  .state = static_cast<core::GrantState>(in.gate())};
  out.limit = {in.limit_bytes(), in.enforced()};
  out.origin = id_of(in.origin());
  out.turn = in.turn();
  out.failed = in.failed();
  out.shared_its_holder = in.shared_its_holder();
  out.refused_bytes = in.refused_bytes();
  get_yielding(in, out);
  for (const state::Grant::GrantDevice& part : in.devices()) {
    get(part, out.devices.emplace_back());
  }
  if (in.has_gate_deadline_ms()) {
    out.state_deadline = instant_of(in.gate_deadline_ms());
  }
  // Ledger::restart_clocks moves this on before any deadline is looked at.
  out.lease_deadline = out.request.ttl && !in.overdue() ? out.created : core::kNever;
  return out;
}

core::EndedGrant ended_grant(core::GrantId id, const state::Grant& in) {
  const state::Request& request = in.request();
  return {id,
          request.uid(),
          request.request_id(),
          request.fingerprint(),
          {static_cast<EndReason>(in.end_reason()), in.end_detail()}};
}

}  // namespace

Row row_of(const core::Grant& grant) {
  state::Grant out;
  state::Request& request = *out.mutable_request();
  if (grant.ended()) {
    request.set_uid(grant.request.asker_uid());
    request.set_request_id(grant.request.request_id);
    request.set_fingerprint(grant.request.fingerprint);
    out.set_end_reason(static_cast<std::uint32_t>(grant.end_cause.reason));
    out.set_end_detail(grant.end_cause.detail);
  } else {
    put(grant.request, request);
    out.set_arrival(static_cast<std::uint64_t>(grant.arrival));
    out.set_bytes(grant.bytes);
    for (const core::GrantDevice& part : grant.devices) {
      put(part, *out.add_devices());
    }
    out.set_created_ms(ms_of(grant.created));
    out.set_overdue(grant.overdue());
    out.set_limit_bytes(grant.limit.bytes);
    out.set_enforced(grant.limit.attached);
    out.set_origin(number_of(grant.origin));
    out.set_turn(grant.turn);
    out.set_failed(grant.failed);
    out.set_shared_its_holder(grant.shared_its_holder);
    out.set_refused_bytes(grant.refused_bytes);
    put_yielding(grant, out);
    out.set_gate(static_cast<std::uint32_t>(grant.state));
    if (grant.state_deadline != core::kNever) {
      out.set_gate_deadline_ms(ms_of(grant.state_deadline));
    }
  }
  return {Table::kGrants, static_cast<std::int64_t>(grant.id), out.SerializeAsString()};
}

Status read_grants(Database& database, std::vector<core::Grant>& live,
                   std::vector<core::EndedGrant>& ended) {
  const auto take = [&](std::int64_t key, const state::Grant& in) {
    if (const auto id = static_cast<core::GrantId>(key); in.end_reason() == 0) {
      live.push_back(live_grant(id, in));
    } else {
      ended.push_back(ended_grant(id, in));
    }
    return true;
  };
  return scan_as<state::Grant>(database, Table::kGrants, -1, take);
}

Row row_of(const core::Waiter& waiter) {
  state::Waiter out;
  put(waiter.request, *out.mutable_request());
  out.set_first_later_grant(static_cast<std::uint64_t>(waiter.hold.first_later_grant));
  out.set_since_ms(ms_of(waiter.since));
  out.set_hold_began_ms(ms_of(waiter.hold.began));
  out.set_doublings(waiter.hold.doublings);
  out.set_stepped_aside(waiter.hold.stepped_aside);
  out.set_grows(number_of(waiter.grows));
  out.set_overtaken(waiter.overtaken);
  if (waiter.plan) {
    out.mutable_plan_devices()->Add(waiter.plan->devices.begin(), waiter.plan->devices.end());
    out.set_plan_number(waiter.plan->number);
  }
  return {Table::kWaiters, static_cast<std::int64_t>(waiter.arrival), out.SerializeAsString()};
}

Status read_waiters(Database& database, std::vector<core::Waiter>& waiters) {
  const auto take = [&](std::int64_t key, const state::Waiter& in) {
    const core::Hold hold{instant_of(in.has_hold_began_ms() ? in.hold_began_ms() : in.since_ms()),
                          core::GrantId{in.first_later_grant()}, in.doublings(),
                          in.stepped_aside()};
    waiters.push_back({get(in.request()), static_cast<core::Arrival>(key),
                       instant_of(in.since_ms()), hold, id_of(in.grows())});
    waiters.back().overtaken = in.overtaken();
    if (!in.plan_devices().empty()) {
      waiters.back().plan =
          core::Plan{in.plan_number(), {in.plan_devices().begin(), in.plan_devices().end()}};
    }
    return true;
  };
  return scan_as<state::Waiter>(database, Table::kWaiters, -1, take);
}

}  // namespace gpuadmit::store
