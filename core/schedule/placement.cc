#include "core/schedule/placement.h"

#include <array>

#include "core/base/text.h"

namespace gpuadmit::core {
namespace {

// A device meets these in turn. The first that too few devices meet is the reason for refusing.
constexpr std::array<RefusalReason, 5> kHurdles = {
    RefusalReason::kNeverFits, RefusalReason::kQuota, RefusalReason::kDeviceUnavailable,
    RefusalReason::kNoFreeAttempt, RefusalReason::kNoFreeStreams};

// A device that has met them all, with the most that the two rules and the quota allow on it.
struct Candidate {
  Device* device = nullptr;
  Bytes now = 0;
  Bytes after_sample = 0;
  Bytes by_quota = 0;
  bool adopts = false;

  [[nodiscard]] Bytes most(View view) const {
    return std::min(by_quota, view == View::kNow ? now : after_sample);
  }
};

Decision refused(RefusalReason reason, bool waiting_can_help = true) {
  return {.reason = reason, .waiting_can_help = waiting_can_help};
}

std::size_t hurdles_met(const Device& device, const Demand& demand, Bytes by_quota) {
  const Record& record = *device.record;
  const bool grows = demand.growing != nullptr;
  const std::array<bool, kHurdles.size()> met = {
      device.could_ever_serve(demand.request), by_quota >= demand.min_bytes, device.open(),
      grows || (device.attempts < record.max_active_attempts &&
                device.account.has_context_for(demand.claim, View::kAfterSample)),
      grows || device.streams + demand.slots.streams <= record.stream_pool_size};
  return static_cast<std::size_t>(std::ranges::find(met, false) - met.begin());
}

Decision refused_at(std::size_t hurdle, const Snapshot& snapshot, const Demand& demand) {
  if (kHurdles.at(hurdle) == RefusalReason::kQuota) {
    const Stays itself = [&](const Grant& grant) { return &grant == demand.growing; };
    return refused(RefusalReason::kQuota, snapshot.could_ever_fit(demand, itself));
  }
  if (kHurdles.at(hurdle) != RefusalReason::kNeverFits) {
    return refused(kHurdles.at(hurdle));
  }
  const auto suits = [&](const auto& device) { return device->suits(demand.request); };
  const auto grants = [&](const auto& one) { return suits(one) && one->record->installed(); };
  const Devices& all = snapshot.devices;
  return all.empty() || (std::ranges::any_of(all, suits) && std::ranges::none_of(all, grants))
             ? refused(RefusalReason::kDeviceUnavailable, all.empty())
             : refused(RefusalReason::kNeverFits, false);
}

// Takes the first candidates that fit this size and that the queue allows. It never goes back on a
// choice, which could cost a walk of the queue for every set of devices. So a request for several
// GPUs may wait although some other set could have passed the waiters ahead of it.
Decision place(const QueueRule& rule, Addition addition, const std::vector<Candidate>& candidates,
               View view) {
  const Demand& demand = addition.demand;
  // A smaller size can fail where a larger fits: it leaves more of the holder's use as overrun.
  const auto fits = [&](const Candidate& one, View in) {
    return addition.bytes <= one.most(in) &&
           one.device->account.most(demand.claim, addition.bytes, in) == addition.bytes;
  };
  addition.devices.reserve(demand.request.gpu_count);
  const Waiter* ahead = nullptr;
  std::uint32_t fitting = 0;
  for (const Candidate& candidate : candidates) {
    if (!fits(candidate, View::kNow) && (view == View::kNow || !fits(candidate, view))) {
      continue;
    }
    ++fitting;
    addition.devices.push_back(candidate.device);
    if (const Waiter* blocker = rule.blocker(addition)) {
      ahead = ahead == nullptr ? blocker : ahead;
      addition.devices.pop_back();
    } else if (addition.devices.size() == demand.request.gpu_count) {
      std::ranges::sort(addition.devices, {},
                        [](const Device* device) { return device->record->device_ordinal; });
      return {.devices = std::move(addition.devices), .bytes = addition.bytes};
    }
  }
  return fitting < demand.request.gpu_count
             ? refused(RefusalReason::kInsufficientMemory)
             : Decision{.reason = RefusalReason::kQueuedAhead, .ahead = ahead};
}

// The largest size that enough of the candidates can take.
Decision choose(const QueueRule& rule, const Demand& demand,
                const std::vector<Candidate>& candidates, View view) {
  std::vector<Bytes> sizes;
  sizes.reserve(candidates.size());
  for (const Candidate& one : candidates) {
    sizes.push_back(one.most(view));
  }
  std::ranges::sort(sizes, std::greater<>());
  Bytes most = std::min(demand.max_bytes, sizes[demand.request.gpu_count - 1]);
  if (most < demand.min_bytes) {
    return refused(RefusalReason::kInsufficientMemory);
  }
  const auto placed = [&](Bytes bytes) { return place(rule, {demand, bytes}, candidates, view); };
  Decision largest = placed(most);
  if (largest.granted() || most == demand.min_bytes) {
    return largest;
  }
  Decision best = placed(demand.min_bytes);
  if (!best.granted()) {
    return best.reason == RefusalReason::kQueuedAhead ? best : largest;
  }
  while (most - best.bytes > 1) {
    const Bytes middle = best.bytes + (most - best.bytes) / 2;
    if (Decision larger = placed(middle); larger.granted()) {
      best = std::move(larger);
    } else {
      most = middle;
    }
  }
  return best;
}

// A waiter with a plan may have what that says, where the queue would allow it nothing else.
Decision choose_or_follow_plan(const QueueRule& rule, const Demand& demand,
                               const std::vector<Candidate>& candidates, View view) {
  Decision chosen = choose(rule, demand, candidates, view);
  if (chosen.granted() || demand.plan == nullptr) {
    return chosen;
  }
  std::vector<Candidate> planned = candidates;
  std::erase_if(planned, [&](const Candidate& one) {
    return std::ranges::count(demand.plan->devices, one.device->id) == 0;
  });
  Decision followed = place(rule, {demand, demand.min_bytes, {}, true}, planned, view);
  return followed.granted() ? followed : chosen;
}

// A successor takes no more than its predecessor gives up, so neither the queue nor its quota has a
// say. The two rules still do: a stranger may have come, or the old process may have left one.
Decision take_over(const Snapshot& snapshot, const Demand& demand, const Grant& predecessor) {
  Claim claim = demand.claim;
  claim.replaces = std::get<Lease>(predecessor.holder());
  Decision decision{.bytes = std::min(demand.max_bytes, predecessor.bytes),
                    .predecessor = &predecessor};
  for (const GrantDevice& part : predecessor.devices) {
    Device& device = device_at(snapshot.devices, part.device);
    const Bytes now = device.account.most(claim, decision.bytes, View::kNow);
    const Bytes later = device.account.most(claim, decision.bytes, View::kAfterSample);
    if (!device.open() || std::max(now, later) < demand.min_bytes) {
      return {};
    }
    decision.needs_sample = decision.needs_sample || now < later;
    decision.bytes = std::max(now, later);
    decision.devices.push_back(&device);
  }
  const auto fits = [&](const Device* device) {
    return device->account.most(claim, decision.bytes, View::kNow) == decision.bytes;
  };
  if (decision.needs_sample || !std::ranges::all_of(decision.devices, fits)) {
    return {.needs_sample = decision.needs_sample};
  }
  return decision;
}

}  // namespace

const Grant* predecessor_of(const Snapshot& snapshot, const Demand& demand) {
  const Request& request = demand.request;
  const auto suits = [&](const GrantDevice& part) {
    return device_at(snapshot.devices, part.device).suits(request);
  };
  for (const Grant* grant : snapshot.grants.yielding().lingering(request.label)) {
    const Request& old = grant->request;
    // What passed waiters because they could preempt it must stay within their reach.
    const bool stays_preemptible =
        !old.preemptible || (request.preemptible && request.priority <= old.priority);
    if (demand.growing == nullptr && request.owner.may_act_for(old.owner) && stays_preemptible &&
        request.min_bytes <= grant->bytes && request.gpu_count == old.gpu_count &&
        request.processes <= std::max(1U, old.processes) && request.streams <= old.streams &&
        std::ranges::all_of(grant->devices, suits)) {
      return grant;
    }
  }
  return nullptr;
}

Decision decide(const Snapshot& snapshot, const QueueRule& rule, const Demand& demand) {
  if (const Grant* predecessor = predecessor_of(snapshot, demand)) {
    if (Decision taken = take_over(snapshot, demand, *predecessor);
        taken.granted() || taken.needs_sample) {
      return taken;
    }
  }
  if (demand.growing != nullptr && demand.growing->must_end()) {
    return refused(RefusalReason::kQueuedAhead, false);
  }
  const Request& request = demand.request;
  std::array<std::uint32_t, kHurdles.size()> meeting{};
  std::vector<Candidate> candidates;
  candidates.reserve(snapshot.devices.size());
  bool holds_back = false;
  const QuotaRoom quota_room = snapshot.quota_room(demand);
  for (const auto& device : snapshot.devices) {
    const Bytes by_quota = quota_room.on(*device);
    const std::size_t met = hurdles_met(*device, demand, by_quota);
    for (std::size_t i = 0; i < met; ++i) {
      ++meeting[i];
    }
    if (met == kHurdles.size()) {
      const Account& account = device->account;
      const Bytes now = account.most(demand.claim, kMaxBytes, View::kNow);
      const Bytes later =
          account.holds_back() ? account.most(demand.claim, kMaxBytes, View::kAfterSample) : now;
      const bool adopts = demand.claim.adopt && !account.processes().claimed(demand.claim).empty();
      candidates.push_back({device.get(), now, std::max(now, later), by_quota, adopts});
      holds_back = holds_back || account.holds_back();
    }
  }
  for (std::size_t i = 0; i < kHurdles.size(); ++i) {
    if (meeting[i] < request.gpu_count) {
      return refused_at(i, snapshot, demand);
    }
  }
  if (!snapshot.has_grant_to_spare(demand)) {
    return {.reason = RefusalReason::kQuota,
            .detail = cat("the daemon has its limit of ", snapshot.limits.grants, " grants")};
  }
  // Most waiters of a long queue end here.
  const auto may_fit = [&](const Candidate& one) { return one.after_sample >= demand.min_bytes; };
  if (std::ranges::count_if(candidates, may_fit) < request.gpu_count) {
    return refused(RefusalReason::kInsufficientMemory);
  }

  // Held-back bytes count as free here, so that the choice does not depend on a sample's timing.
  std::ranges::sort(candidates, {}, [&](const Candidate& one) {
    return std::tuple(!one.adopts, request.pack ? one.after_sample : kMaxBytes - one.after_sample,
                      one.device->record->device_ordinal);
  });
  Decision decision = choose_or_follow_plan(rule, demand, candidates, View::kNow);
  if (!holds_back || decision.bytes == demand.max_bytes) {
    return decision;
  }
  Decision later = choose_or_follow_plan(rule, demand, candidates, View::kAfterSample);
  if (decision.granted()) {
    decision.gains_from_sample = later.bytes > decision.bytes;
  } else if (later.granted()) {
    decision.needs_sample = true;
  } else {
    later.gains_from_sample = later.reason == RefusalReason::kQueuedAhead;
    return later;
  }
  return decision;
}

Bytes most_that_passes(const QueueRule& rule, Device& device, Bytes cap) {
  const Request request{.owner = {std::numeric_limits<std::uint32_t>::max()}};
  const Demand newcomer{
      request, {0, Arrival{kMaxBytes}, std::numeric_limits<double>::max()}, {Lease{}}, {1, 1}};
  const auto passes = [&](Bytes bytes) {
    return rule.blocker({newcomer, bytes, {&device}}) == nullptr;
  };
  for (Bytes least = passes(cap) ? cap : 0; least < cap;) {
    const Bytes middle = cap - (cap - least) / 2;
    if (passes(middle)) {
      least = middle;
    } else {
      cap = middle - 1;
    }
  }
  return cap;
}

}  // namespace gpuadmit::core
