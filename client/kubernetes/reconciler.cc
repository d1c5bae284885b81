#include "client/kubernetes/reconciler.h"

#include <algorithm>

#include "client/kubernetes/allocation.h"
#include "client/kubernetes/limit_files.h"

namespace gpuadmit::kubernetes {
namespace {

constexpr Duration kNextPass = std::chrono::seconds(5);
constexpr Duration kLimitCheck = std::chrono::seconds(5);
constexpr Duration kLongestCountInterval = std::chrono::minutes(2);
constexpr Duration kLongestWait = std::chrono::hours(24);

}  // namespace

Reconciler::Reconciler(const ApiServer& api, ClaimGrants& grants, Claims& claims)
    : api_(api), grants_(grants), claims_(claims) {}

void Reconciler::update(const v1::GetStatusResponse& status, Clock::time_point now) {
  const std::string summary = summary_of(status);
  if (has_news_.exchange(false) || rechecks_all_ || summary != summary_ ||
      claims_.changes() != changes_ || now >= retry_at_.value_or(Clock::time_point::max())) {
    summary_ = summary;
    changes_ = claims_.changes();
    retry_at_.reset();
    limits_due_at_ = now;
    if (!failures_.note(reconcile_all(now))) {
      retry_at_ = now + kNextPass;
    }
  }
  if (now < limits_due_at_) {
    return;
  }
  limits_due_at_ = now + kLimitCheck;
  for (auto& [uid, claim] : tracked_) {
    if (claim.record.enforce() && !claim.grants.empty()) {
      if (const auto lock = claims_.lock_claim(uid); lock && claims_.changes() == changes_) {
        if (const Status kept = update_limit(claim); !kept) {
          claim.failures.note(kept);
          claim.grants.clear();
          retry_at_ = now + kNextPass;
        }
      }
    }
  }
}

Status Reconciler::reconcile_all(Clock::time_point now) {
  const std::uint64_t refusals = claims_.refusals();
  const bool rechecks_all = rechecks_all_.exchange(false) || refusals != refusals_;
  refusals_ = refusals;
  auto uids = claims_.files().uids();
  auto listed = grants_.list();
  if (!uids || !listed) {
    rechecks_all_ = rechecks_all_ || rechecks_all;
    return uids ? listed.error() : uids.error();
  }
  for (const auto& [uid, grants] : *listed) {
    uids->insert(uid);
  }
  std::erase_if(tracked_, [&](const auto& entry) { return !uids->contains(entry.first); });
  api_failure_.reset();
  for (const std::string& uid : *uids) {
    Tracked& claim = tracked_.try_emplace(uid, Tracked{FailureLog("claim " + uid)}).first->second;
    {
      const std::scoped_lock lock(mutex_);
      claim.needs_recheck =
          std::exchange(claim.may_have_ended, false) || claim.needs_recheck || rechecks_all;
    }
    // A call that has the lock does its own waiting, and will count as a change when it ends.
    if (const auto lock = claims_.lock_claim(uid); !lock) {
      claim.waiter = {};
    } else if (!claim.failures.note(reconcile(uid, (*listed)[uid], claim))) {
      retry_at_ = now + kNextPass;
    }
  }
  return Done{};
}

// `listed` was read before the claim was locked, so it is read again to take or end a grant.
Status Reconciler::reconcile(const std::string& uid, const Grants& listed, Tracked& claim) {
  const Result<ClaimRecord> stored = claims_.files().load(uid);
  claim.record = stored ? *stored : ClaimRecord();
  claim.grants.clear();
  const Result<bool> has_ended = claim.needs_recheck || !stored ? recheck(uid, claim) : false;
  if (has_ended && *has_ended) {
    claim.record.Clear();
    claim.waiter = {};
    return claims_.discard(uid);
  }
  if (!claim.record.parts().empty()) {
    follow_pods(claim);
    Result<Grants> held = claims_.establish(claim.record, {}, listed);
    if (!held && held.error().code == ErrorCode::kRefused) {
      wait_for_grants(claim);
    }
    GPUADMIT_ASSIGN(claim.grants, std::move(held));
    claim.waiter = {};
    if (listed.size() < claim.grants.size() && claims_.changes() == changes_) {
      say(claim.record.name(), " has its grants again");
    }
  }
  GPUADMIT_TRY(has_ended);
  return Done{};
}

Result<bool> Reconciler::recheck(const std::string& uid, Tracked& claim) {
  GPUADMIT_ASSIGN(auto listed, grants_.list());
  const Grants& grants = listed[uid];
  if (claim.record.name().empty() && grants.empty()) {
    return true;
  }
  // An API server that does not answer would cost each claim its time limit.
  if (api_failure_) {
    return *api_failure_;
  }
  const std::string name = claim.record.name().empty() ? grants[0].label() : claim.record.name();
  const auto found = claims_.look_up(uid, name);
  if (!found) {
    api_failure_ = found.error().code == kApiAway ? std::optional(found.error()) : std::nullopt;
    return found.error();
  }
  if (*found) {
    claim.record = **found;
    claim.needs_recheck = false;
    return false;
  }
  if (uses_gpu(grants)) {
    return invalid(name, " has ended, but its pod still uses the GPU, so it keeps its grant");
  }
  say("unprepared ", name, ", which ended unnoticed");
  return true;
}

// The kubelet prepares a claim only for its first pod.
void Reconciler::follow_pods(Tracked& claim) {
  const auto address = address_of(claim.record.name());
  if (claim.record.shareable() && address && !claim.watch.joinable()) {
    const std::string path =
        cat(address->collection, "?fieldSelector=metadata.name%3D", address->name);
    claim.watch = api_.watch(path, [this, &claim, uid = claim.record.uid()](const Event& event) {
      const std::scoped_lock lock(mutex_);
      const bool is_ours = event.object().metadata().uid() == uid;
      claim.watched = is_ours ? event.object() : claim.watched;
      claim.may_have_ended = claim.may_have_ended || !is_ours || event.type() == "DELETED" ||
                             event.object().status().reserved_for().empty();
      has_news_ = true;
    });
  }
  const std::scoped_lock lock(mutex_);
  if (claim.watched) {
    add_pods(*claim.watched, claim.record);
  }
}

// Requests that do not wait would never pass the host's waiters. Once this one is granted, the
// daemon's status changes, and the next pass finds the grants.
void Reconciler::wait_for_grants(Tracked& claim) {
  if (!claim.waiter.joinable() || claim.waited.wait_for(Duration()) == std::future_status::ready) {
    std::packaged_task<void(const std::stop_token&)> wait(
        [this, record = claim.record](const std::stop_token& stop) {
          std::ignore = grants_.hold(record, Clock::now() + kLongestWait, {}, stop);
        });
    claim.waited = wait.get_future();
    claim.waiter = std::jthread(std::move(wait));
  }
}

Status Reconciler::update_limit(Tracked& claim) {
  const Bytes limit = least_size(claim.grants);
  GPUADMIT_ASSIGN(const bool attached,
                  write_limit(claims_.files().folder(claim.record.uid()), claim.record, limit));
  for (v1::Grant& grant : claim.grants) {
    GPUADMIT_ASSIGN(grant, grants_.report_limit(grant, limit, attached));
  }
  if (const Clock::time_point now = Clock::now(); attached && now >= claim.counts_due_at) {
    claim.count_interval = std::min(claim.count_interval + kLimitCheck, kLongestCountInterval);
    claim.counts_due_at = now + claim.count_interval;
    return report_counts(claim);
  }
  return Done{};
}

Status Reconciler::report_counts(const Tracked& claim) {
  GPUADMIT_ASSIGN(const Counts counts,
                  read_counts(claims_.files().folder(claim.record.uid()), claim.record));
  for (std::size_t part = 0; part < std::min(counts.used.size(), claim.grants.size()); ++part) {
    GPUADMIT_TRY(grants_.report_count(claim.grants[part], counts.raises, counts.used[part]));
  }
  return Done{};
}

}  // namespace gpuadmit::kubernetes
