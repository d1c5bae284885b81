#include "core/placement.h"

#include <algorithm>
#include <array>

namespace gpuadmit::core {
namespace {

Verdict refused(RefusalReason reason, bool waiting_can_help = true) {
  return {.reason = reason, .waiting_can_help = waiting_can_help};
}

bool could_ever_hold(const Record& record, const Request& request) {
  if (!record.installed()) {
    return record.memory_manager_installation.retry_can_help;
  }
  const Bytes contexts = saturating_mul(saturating_sub(request.processes, 1),
                                        record.resource_profile.terms.driver_fixed_bytes);
  return saturating_add(request.least_bytes, contexts) <= record.resource_profile.grantable_bytes &&
         request.streams <= record.stream_pool_size;
}

// A device meets these in turn. The first that too few devices meet is the reason for refusing.
constexpr std::array<RefusalReason, 4> kHurdles = {
    RefusalReason::kNeverFits, RefusalReason::kDeviceUnavailable, RefusalReason::kNoFreeAttempt,
    RefusalReason::kNoFreeStreams};

std::size_t hurdles_met(const Device& device, const Request& request) {
  const std::array<bool, kHurdles.size()> met = {
      could_ever_hold(*device.record, request), device.open(),
      device.grants.size() < device.record->max_active_attempts,
      device.streams + request.streams <= device.record->stream_pool_size};
  return static_cast<std::size_t>(std::ranges::find(met, false) - met.begin());
}

}  // namespace

Verdict Placement::decide(const Request& request, Rank rank, GrantId id) const {
  const Claim claim{holder_of(request, id), request.processes, request.adopt};
  std::array<std::uint32_t, kHurdles.size()> meeting{};
  std::vector<Candidate> candidates;
  bool any_suits = false;
  bool any_installed = false;
  bool unsettled = false;
  for (const auto& device : devices_) {
    if (!device->suits(request)) {
      continue;
    }
    any_suits = true;
    any_installed = any_installed || device->record->installed();
    const std::size_t met = hurdles_met(*device, request);
    for (std::size_t i = 0; i < met; ++i) {
      ++meeting[i];
    }
    if (met == kHurdles.size()) {
      const Account& account = device->account;
      const Bytes now = account.most(claim, kMaxBytes, View::kNow);
      const Bytes settled =
          account.holds_back() ? account.most(claim, kMaxBytes, View::kSettled) : now;
      candidates.push_back({device.get(), now, std::max(now, settled)});
      unsettled = unsettled || account.holds_back();
    }
  }

  if (meeting[0] < request.gpu_count) {
    if (devices_.empty() || (any_suits && !any_installed)) {
      return refused(RefusalReason::kDeviceUnavailable, devices_.empty());
    }
    return refused(RefusalReason::kNeverFits, false);
  }
  if (!quotas_.allows(request)) {
    return refused(RefusalReason::kQuota,
                   request.least_bytes <= quotas_.quota(request.owner.uid) / request.gpu_count);
  }
  for (std::size_t i = 1; i < kHurdles.size(); ++i) {
    if (meeting[i] < request.gpu_count) {
      return refused(kHurdles[i]);
    }
  }

  Verdict verdict = choose(request, rank, claim.holder, candidates, View::kNow);
  if (!unsettled || verdict.bytes == request.most_bytes) {
    return verdict;
  }
  const Verdict settled = choose(request, rank, claim.holder, candidates, View::kSettled);
  if (verdict.granted()) {
    verdict.gains_from_sample = settled.bytes > verdict.bytes;
  } else if (settled.granted()) {
    verdict.needs_sample = true;
  } else {
    verdict.reason = settled.reason;
    verdict.gains_from_sample = settled.reason == RefusalReason::kQueuedAhead;
  }
  return verdict;
}

Verdict Placement::choose(const Request& request, Rank rank, const HolderId& holder,
                          std::vector<Candidate> candidates, View view) const {
  const Bytes cap = std::min(request.most_bytes, quotas_.room(request));
  const Claim claim{holder, request.processes, request.adopt};
  const auto size_on = [&](const Candidate& one) {
    return std::min(cap, view == View::kNow ? one.now : one.settled);
  };
  // A smaller size can fail where a larger fits: it leaves more of the holder's use as overrun.
  const auto fits = [&](const Device* device, Bytes bytes) {
    return device->account.most(claim, bytes, View::kNow) == bytes ||
           (view == View::kSettled && device->account.most(claim, bytes, view) == bytes);
  };
  std::erase_if(candidates, [&](const Candidate& one) {
    return size_on(one) < request.least_bytes || !fits(one.device, size_on(one));
  });
  if (candidates.size() < request.gpu_count) {
    return refused(RefusalReason::kInsufficientMemory);
  }
  // By the settled figures, so that placement does not hang on when the last sample came.
  std::ranges::stable_sort(candidates, [&](const Candidate& a, const Candidate& b) {
    if (size_on(a) != size_on(b)) {
      return size_on(a) > size_on(b);
    }
    return request.pack ? a.settled < b.settled : a.settled > b.settled;
  });

  Addition addition{{holder, request.least_bytes, request.processes}, 1, request.streams};
  Bytes most = cap;
  for (const Candidate& candidate : candidates) {
    addition.devices.push_back(candidate.device);
    if (!may_pass_all(rank, addition)) {
      addition.devices.pop_back();
      continue;
    }
    most = std::min(most, size_on(candidate));
    if (addition.devices.size() == request.gpu_count) {
      break;
    }
  }
  if (addition.devices.size() < request.gpu_count) {
    return refused(RefusalReason::kQueuedAhead);
  }

  Bytes bytes = request.least_bytes;
  for (addition.share.bytes = most; bytes < most;
       addition.share.bytes = most - (most - bytes) / 2) {
    if (may_pass_all(rank, addition)) {
      bytes = addition.share.bytes;
    } else {
      most = addition.share.bytes - 1;
    }
  }
  if (!std::ranges::all_of(addition.devices, [&](const Device* one) { return fits(one, bytes); })) {
    return refused(RefusalReason::kInsufficientMemory);
  }
  std::ranges::sort(addition.devices, {},
                    [](const Device* device) { return device->record->device_ordinal; });
  return {.devices = std::move(addition.devices), .bytes = bytes};
}

Verdict Placement::decide_growth(const Grant& grant, std::vector<Device*> devices,
                                 Bytes bytes) const {
  Request grown = grant.request;
  grown.least_bytes = bytes;
  const Claim claim{holder_of(grant.request, grant.id)};
  const Bytes more = bytes - grant.bytes;
  const auto on_all = [&](auto holds) { return std::ranges::all_of(devices, holds); };
  const auto fits = [&](View view) {
    return on_all([&](const Device* one) { return one->account.most(claim, more, view) == more; });
  };
  if (!on_all([&](const Device* one) { return could_ever_hold(*one->record, grown); })) {
    return refused(RefusalReason::kNeverFits, false);
  }
  if (quotas_.room(grown) < more) {
    return refused(RefusalReason::kQuota,
                   bytes <= quotas_.quota(grown.owner.uid) / grown.gpu_count);
  }
  if (!on_all([](const Device* one) { return one->open(); })) {
    return refused(RefusalReason::kDeviceUnavailable);
  }
  const bool fits_now = fits(View::kNow);
  if (!fits_now && !fits(View::kSettled)) {
    return refused(RefusalReason::kInsufficientMemory);
  }
  const Addition addition{.share = {claim.holder, more}, .devices = devices};
  for (const auto& [rank, waiter] : queue_) {
    if (waiter.passed_by(grant) && !may_pass(waiter, addition)) {
      return refused(RefusalReason::kQueuedAhead);
    }
  }
  return fits_now ? Verdict{.devices = std::move(devices), .bytes = bytes}
                  : Verdict{.needs_sample = true};
}

bool Placement::may_pass_all(Rank rank, const Addition& addition) const {
  if (const auto blocker = queue_.find(last_blocker_);
      blocker != queue_.end() && blocker->first < rank && !may_pass(blocker->second, addition)) {
    return false;
  }
  for (auto ahead = queue_.begin(); ahead != queue_.end() && ahead->first < rank; ++ahead) {
    if (!may_pass(ahead->second, addition)) {
      last_blocker_ = ahead->first;
      return false;
    }
  }
  return true;
}

bool Placement::may_pass(const Waiter& waiter, const Addition& addition) const {
  const Request& request = waiter.request;
  const bool competes = std::ranges::any_of(addition.devices, [&](const Device* device) {
    return device->suits(request) && could_ever_hold(*device->record, request);
  });
  return !competes || request.dry_run || !quotas_.allows(request) || would_fit(waiter, &addition) ||
         !would_fit(waiter, nullptr);
}

// Whether the waiter would fit beside the grants that passed it and `addition`, or, without an
// addition, beside no grant at all.
bool Placement::would_fit(const Waiter& waiter, const Addition* addition) const {
  const Request& request = waiter.request;
  const Claim claim{holder_of(request, {}), request.processes, request.adopt};
  std::uint32_t fitting = 0;
  for (const auto& device : devices_) {
    if (!device->open() || !device->suits(request) || !could_ever_hold(*device->record, request)) {
      continue;
    }
    std::vector<Share> staying;
    std::uint64_t attempts = 1;
    std::uint64_t streams = request.streams;
    if (addition != nullptr) {
      for (auto later = device->grants.lower_bound(waiter.first_later_grant);
           later != device->grants.end(); ++later) {
        const Grant& grant = *later->second;
        if (waiter.passed_by(grant)) {
          staying.push_back(share_of(grant));
          ++attempts;
          streams += grant.request.streams;
        }
      }
      if (std::ranges::find(addition->devices, device.get()) != addition->devices.end()) {
        staying.push_back(addition->share);
        attempts += addition->attempts;
        streams += addition->streams;
      }
    }
    if (attempts <= device->record->max_active_attempts &&
        streams <= device->record->stream_pool_size &&
        device->account.fits_beside(std::move(staying), claim, request.least_bytes) &&
        ++fitting == request.gpu_count) {
      return true;
    }
  }
  return false;
}

}  // namespace gpuadmit::core
