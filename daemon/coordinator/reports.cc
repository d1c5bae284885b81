#include "daemon/coordinator/reports.h"

#include <algorithm>
#include <bit>

#include "core/base/check.h"
#include "daemon/coordinator/messages.h"
#include "daemon/coordinator/user_status.h"
#include "daemon/store/history.h"
#include "proto/convert.h"
#include "version.h"

namespace gpuadmit::daemon {
namespace {

constexpr std::size_t kUsesPerStatus = 256;
constexpr std::size_t kUsersPerStatus = 256;
constexpr Duration kFreshSampleTimeout{250};

// Where a page of ListGrants starts: at a grant, or past all of them at a place in the queue.
struct PageStart {
  core::GrantId grant{};
  std::optional<core::Rank> waiter;
};

Result<PageStart> parse_token(const std::string& token) {
  const std::vector<std::string_view> parts = split(token, ":");
  if (token.empty()) {
    return PageStart{};
  }
  const auto number = parse_integer<std::uint64_t>(parts.empty() ? "" : parts[0]);
  if (number && parts.size() == 1) {
    return PageStart{core::GrantId{*number}};
  }
  const auto priority = parse_integer<std::int32_t>(parts.size() == 3 ? parts[1] : "");
  const auto turn = parse_integer<std::uint64_t>(parts.size() == 3 ? parts[2] : "");
  if (number && priority && turn) {
    return PageStart{
        .waiter = core::Rank{*priority, core::Arrival{*number}, std::bit_cast<double>(*turn)}};
  }
  return store::bad_page_token(token);
}

void fill_recalls(const core::Ledger& ledger, const core::Owner* only, v1::GetStatusResponse& out) {
  std::vector<const core::Grant*> recalled;
  for (const auto& [id, grant] : ledger.recallable()) {
    out.set_idle_count(out.idle_count() + (grant->idle ? 1 : 0));
    out.set_late_count(out.late_count() + (grant->late() ? 1 : 0));
    if (grant->recall) {
      recalled.push_back(grant);
    }
  }
  out.set_recalled_count(static_cast<std::uint32_t>(recalled.size()));
  std::erase_if(recalled, [&](const core::Grant* grant) {
    return only != nullptr && grant->request.owner.uid != only->uid;
  });
  std::ranges::stable_sort(recalled, std::greater<>(), &core::Grant::late);
  recalled.resize(std::min(recalled.size(), kUsesPerStatus));
  for (const core::Grant* grant : recalled) {
    fill(ledger, *grant, *out.add_recalled_grants());
  }
}

void fill_users(const core::Ledger& ledger, std::size_t most, const core::Owner* only,
                v1::GetStatusResponse& out) {
  for (v1::UserStatus& user : status_of_users(ledger, only != nullptr ? SIZE_MAX : most)) {
    if (only == nullptr || user.user() == only->user) {
      *out.add_users() = std::move(user);
    }
  }
}

void fill_details(const core::Device& device, v1::DeviceStatus& out) {
  if (const auto& instance = device.record->facts.mig_instance) {
    out.set_mig_parent(instance->parent);
  }
  out.set_exclusive(device.account.is_exclusive());
  for (const std::string& name : device.users.names) {
    out.add_users(printable(name));
  }
  const core::FreeMemory& free = device.account.free();
  if (device.record->shares_host_memory()) {
    out.set_host_bytes(free.unattributed());
  } else if (free.doubtful() > 0) {
    out.set_unattributed_bytes(free.doubtful());
  }
  if (const auto& worst = device.terms_check.worst()) {
    v1::Shortfall& shortfall = *out.mutable_shortfall();
    *shortfall.mutable_holder() = to_api(worst->holder);
    shortfall.set_allocated_bytes(worst->allocated_bytes);
    shortfall.set_driver_bytes(worst->driver_bytes);
  }
}

}  // namespace

v1::DeviceStatus status_of(const core::Ledger& ledger, const core::Device& device,
                           const core::Owner* only) {
  DeviceStatus status = core::Ledger::status(device, only != nullptr ? SIZE_MAX : kUsesPerStatus);
  if (only != nullptr) {
    std::erase_if(status.uses, [&](const Use& use) { return use.user != only->user; });
    core::keep_largest(status.uses, kUsesPerStatus);
  }
  status.blocked_bytes = status.available_bytes - ledger.within_reach(status);
  status.available_bytes -= status.blocked_bytes;
  v1::DeviceStatus out = to_api(status);
  for (v1::Use& use : *out.mutable_uses()) {
    if (use.kind() == v1::Use::GRANTED) {
      use.set_enforced(ledger.grant(*core::parse_grant_id(use.grant_id()))->limit.attached);
    }
  }
  const core::Device::Left pods =
      device.left([](const core::Grant& grant) { return !grant.request.pods.empty(); });
  const Bytes fixed = device.record->resource_profile.terms.driver_fixed_bytes;
  Bytes pod_bytes = 0;
  for (const core::Share& share : pods.shares) {
    pod_bytes += share.bytes + fixed + device.record->context_bytes(share.processes);
  }
  out.set_pod_bytes(pod_bytes);
  out.set_pod_grants(static_cast<std::uint32_t>(pods.slots.attempts));
  out.set_driver_fixed_bytes(fixed);
  fill_details(device, out);
  return out;
}

void Reports::fill_warnings(v1::GetStatusResponse& out) const {
  if (!store_.problem().empty() && store_.has_durable_rows()) {
    out.add_warnings("a fault, drain, reset or detach is not stored, so a restart would lose it");
  }
  const auto settings = settings_.read();
  for (std::string& warning : settings->unmatched(registry_.names())) {
    out.add_warnings(std::move(warning));
  }
  for (const auto& device : ledger_.devices()) {
    if (std::string warning = core::class_warning(*device->record); !warning.empty()) {
      out.add_warnings(std::move(warning));
    }
  }
  for (const std::string& change : settings->awaiting_restart) {
    out.add_warnings("a change of the config waits for a restart: " + change);
  }
  if (const std::string problem = usage_.problem(); !problem.empty() && store_.problem().empty()) {
    out.add_warnings("usage is not stored: " + problem);
  }
}

void Reports::fill_status(v1::GetStatusResponse& out, std::size_t most_users,
                          const core::Owner* only) const {
  for (const auto& device : ledger_.devices()) {
    *out.add_devices() = status_of(ledger_, *device, only);
  }
  std::vector<Use> stuck;
  for (const core::Grant* grant : ledger_.waiting_for_each_other()) {
    stuck.push_back(grant->use());
  }
  core::keep_largest(stuck, kUsesPerStatus);
  for (const Use& use : stuck) {
    *out.add_waiting_for_each_other() = to_api(use);
  }
  fill_recalls(ledger_, only, out);
  fill_users(ledger_, most_users, only, out);
  fill_warnings(out);
  out.set_simulated(simulated_);
  out.set_detached(registry_.daemon_state().is_detached());
  out.set_backend_health_generation(registry_.daemon_state().backend_generation);
  out.set_grant_count(static_cast<std::uint32_t>(ledger_.grants().size()));
  out.set_waiter_count(static_cast<std::uint32_t>(ledger_.queue().size()));
  out.set_version(kVersion);
  out.set_driver_problem(health_.driver_problem);
  out.set_store_problem(printable(store_.problem()));
  const auto settings = settings_.read();
  out.set_class_dir(printable(settings->class_dir));
  out.set_enforce_by_default(settings->enforce_by_default);
  out.set_config_file(printable(settings->file));
}

void Reports::fill_for_caller(const v1::GetStatusRequest& in, const Caller& caller,
                              std::uint64_t round, v1::GetStatusResponse& out) const {
  fill_status(out, kUsersPerStatus, in.mine() ? &caller.owner : nullptr);
  out.set_caller_is_admin(caller.admin);
  for (v1::DeviceStatus& device : *out.mutable_devices()) {
    device.set_open_to_caller(ledger_.device(device.uuid())->users.include(caller.owner));
    if (in.fresh()) {
      device.set_fresh(sampler_.has_figures_of(device.uuid(), round));
    }
  }
}

Status Reports::get_status(const v1::GetStatusRequest& in, v1::GetStatusResponse& out,
                           const CallPtr& call) {
  sampler_.expire_samples();
  const std::uint64_t round = in.fresh() ? sampler_.want_all_samples() : 0;
  outbox_.postpone(
      call, Outbox::When::kBeforeCommit, now() + kFreshSampleTimeout,
      [this, round] { return sampler_.sampled(round, kFreshSampleTimeout); },
      [this, round, &in, &out, call] {
        fill_for_caller(in, call->caller(), round, out);
        return Done{};
      });
  return Done{};
}

Status Reports::list_grants(const v1::ListGrantsRequest& in, v1::ListGrantsResponse& out,
                            const CallPtr& call) {
  // The list follows its batch's commit, so that it names only stored grants and waiters, unless it
  // would have to wait out a checkpoint for that.
  const auto when =
      store_.checkpointing() ? Outbox::When::kBeforeCommit : Outbox::When::kAfterCommit;
  outbox_.postpone(call, when, now(), nullptr, [this, &in, &out, uid = call->caller().owner.uid] {
    return fill_page(in, uid, out);
  });
  return Done{};
}

Status Reports::fill_page(const v1::ListGrantsRequest& in, std::uint32_t uid,
                          v1::ListGrantsResponse& out) const {
  GPUADMIT_ASSIGN(PageStart start, parse_token(in.page_token()));
  // Under fair share, its turn will have moved since the last page.
  if (const core::Waiter* next = start.waiter ? ledger_.waiter(start.waiter->arrival) : nullptr) {
    start.waiter = next->rank();
  }
  const auto is_wanted = [&](const core::Request& one) {
    return !in.mine() || one.owner.uid == uid;
  };
  int room = store::page_size(in.page_size());
  const auto& grants = ledger_.grants();
  for (auto grant = start.waiter ? grants.end() : grants.lower_bound(start.grant);
       grant != grants.end(); ++grant) {
    if (!is_wanted(grant->second.request)) {
      continue;
    }
    if (room-- == 0) {
      out.set_next_page_token(cat(static_cast<std::uint64_t>(grant->first)));
      return Done{};
    }
    fill(ledger_, grant->second, *out.add_grants());
  }
  std::uint32_t position = 0;
  for (const auto& [rank, waiter] : ledger_.queue()) {
    ++position;
    if ((start.waiter && rank < *start.waiter) || !is_wanted(waiter.request)) {
      continue;
    }
    if (room-- == 0) {
      out.set_next_page_token(cat(static_cast<std::uint64_t>(rank.arrival), ":", rank.priority, ":",
                                  std::bit_cast<std::uint64_t>(rank.turn)));
      break;
    }
    v1::Waiter& listed = *out.add_waiters();
    fill(ledger_, waiter, listed);
    listed.set_position(position);
  }
  return Done{};
}

std::string Reports::summary() const {
  const auto& devices = ledger_.devices();
  const auto could_grant = [](const auto& one) {
    return !one->record->facts.mig_mode.value_or(false);
  };
  const std::string& problem = store_.problem().empty() ? health_.driver_problem : store_.problem();
  return printable(
      cat(simulated_ ? "SIMULATED: " : "",
          std::ranges::count_if(devices, [](const auto& one) { return one->open(); }), " of ",
          std::ranges::count_if(devices, could_grant), " GPUs granting, ", ledger_.grants().size(),
          ledger_.grants().size() == 1 ? " grant, " : " grants, ", ledger_.queue().size(),
          " waiting", registry_.daemon_state().is_detached() ? "; detached" : "",
          problem.empty() ? "" : "; ", problem));
}

}  // namespace gpuadmit::daemon
