#include "core/schedule/placement.h"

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
  return saturating_add(request.min_bytes, contexts) <= record.resource_profile.grantable_bytes &&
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
                   request.min_bytes <= quotas_.quota(request.owner.uid) / request.gpu_count);
  }
  for (std::size_t i = 1; i < kHurdles.size(); ++i) {
    if (meeting[i] < request.gpu_count) {
      return refused(kHurdles[i]);
    }
  }

  // By the settled figures, so that placement does not hang on when the last sample came.
  std::ranges::stable_sort(candidates, [&](const Candidate& a, const Candidate& b) {
    return request.pack ? a.settled < b.settled : a.settled > b.settled;
  });
  Verdict verdict = choose(request, rank, claim, candidates, View::kNow);
  if (!unsettled || verdict.bytes == request.max_bytes) {
    return verdict;
  }
  const Verdict settled = choose(request, rank, claim, candidates, View::kSettled);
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

// The largest size that enough of the candidates can place.
Verdict Placement::choose(const Request& request, Rank rank, const Claim& claim,
                          const std::vector<Candidate>& candidates, View view) const {
  std::vector<Bytes> sizes;
  sizes.reserve(candidates.size());
  for (const Candidate& one : candidates) {
    sizes.push_back(view == View::kNow ? one.now : one.settled);
  }
  std::ranges::sort(sizes, std::greater<>());
  Bytes most = std::min({request.max_bytes, quotas_.room(request), sizes[request.gpu_count - 1]});
  if (most < request.min_bytes) {
    return refused(RefusalReason::kInsufficientMemory);
  }
  const auto placed = [&](Bytes bytes) {
    return place(request, rank, {claim, bytes}, candidates, view);
  };
  Verdict largest = placed(most);
  if (largest.granted() || most == request.min_bytes) {
    return largest;
  }
  Verdict best = placed(request.min_bytes);
  if (!best.granted()) {
    return best.reason == RefusalReason::kQueuedAhead ? best : largest;
  }
  while (most - best.bytes > 1) {
    const Bytes middle = best.bytes + (most - best.bytes) / 2;
    if (Verdict larger = placed(middle); larger.granted()) {
      best = std::move(larger);
    } else {
      most = middle;
    }
  }
  return best;
}

// Takes the first candidates that fit this size and that the queue allows. It never goes back on a
// choice, which could cost a walk of the queue for every set of devices. So a request for several
// GPUs may wait although some other set could have passed the waiters ahead of it.
Verdict Placement::place(const Request& request, Rank rank, const Prospect& prospect,
                         const std::vector<Candidate>& candidates, View view) const {
  // A smaller size can fail where a larger fits: it leaves more of the holder's use as overrun.
  const auto fits = [&](const Candidate& one, View in) {
    return prospect.bytes <= (in == View::kNow ? one.now : one.settled) &&
           one.device->account.most(prospect.claim, prospect.bytes, in) == prospect.bytes;
  };
  Addition addition{prospect, 1, request.streams};
  std::uint32_t fitting = 0;
  for (const Candidate& candidate : candidates) {
    if (!fits(candidate, View::kNow) && (view == View::kNow || !fits(candidate, view))) {
      continue;
    }
    ++fitting;
    addition.devices.push_back(candidate.device);
    if (!may_pass_all(rank, addition)) {
      addition.devices.pop_back();
    } else if (addition.devices.size() == request.gpu_count) {
      std::ranges::sort(addition.devices, {},
                        [](const Device* device) { return device->record->device_ordinal; });
      return {.devices = std::move(addition.devices), .bytes = prospect.bytes};
    }
  }
  return refused(fitting < request.gpu_count ? RefusalReason::kInsufficientMemory
                                             : RefusalReason::kQueuedAhead);
}

Verdict Placement::decide_growth(const Grant& grant, std::vector<Device*> devices,
                                 Bytes bytes) const {
  Request grown = grant.request;
  grown.min_bytes = bytes;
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
  const Addition addition{.prospect = {claim, more}, .devices = devices};
  for (const auto& [rank, waiter] : queue_) {
    if (waiter.passed_by(grant) && !may_pass(waiter, addition)) {
      return refused(RefusalReason::kQueuedAhead);
    }
  }
  return fits_now ? Verdict{.devices = std::move(devices), .bytes = bytes}
                  : Verdict{.needs_sample = true};
}

Bytes Placement::most_that_passes(Device& device, const Claim& claim, Bytes cap) const {
  for (auto ahead = queue_.begin(); ahead != queue_.end() && ahead->first.priority >= 0 && cap > 0;
       ++ahead) {
    const auto passes = [&](Bytes bytes) {
      return may_pass(ahead->second, {{claim, bytes}, 1, 1, {&device}});
    };
    for (Bytes least = passes(cap) ? cap : 0; least < cap;) {
      const Bytes middle = cap - (cap - least) / 2;
      if (passes(middle)) {
        least = middle;
      } else {
        cap = middle - 1;
      }
    }
  }
  return cap;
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
    const Prospect* passer = nullptr;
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
        passer = &addition->prospect;
        attempts += addition->attempts;
        streams += addition->streams;
      }
    }
    if (attempts <= device->record->max_active_attempts &&
        streams <= device->record->stream_pool_size &&
        device->account.fits_beside(std::move(staying), passer, {claim, request.min_bytes}) &&
        ++fitting == request.gpu_count) {
      return true;
    }
  }
  return false;
}

}  // namespace gpuadmit::core
