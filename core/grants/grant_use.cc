// The part of GrantTable that samples move: use, peaks, overruns, and holders that do no work.
#include <utility>

#include "core/grants/grant_table.h"

namespace gpuadmit::core {
namespace {

// The driver remembers work only for a few seconds, so a longer gap between samples could hide it.
constexpr Duration kLongestGap = std::chrono::seconds(5);
// A shorter pause is not worth a write to the store.
constexpr Duration kRestsAfter = std::chrono::minutes(1);

std::set<Holder> holders_at_work(const Device& device, const std::vector<std::uint32_t>& pids) {
  std::set<Holder> found;
  const auto& listed = device.account.processes().by_pid();
  for (const std::uint32_t pid : pids) {
    if (const auto one = listed.find(pid); one != listed.end() && one->second.holder) {
      found.insert(*one->second.holder);
    }
  }
  return found;
}

}  // namespace

void GrantTable::raise_peak(const Device& device, Grant& grant, Bytes bytes) {
  if (Bytes& peak = device.part_of(grant).peak_bytes; bytes > peak) {
    peak = bytes;
    listener_.changed(grant, Change::kPeak);
  }
}

Instant GrantTable::watched_since(const Grant& grant, Instant now) const {
  Instant since = std::holds_alternative<Lease>(grant.holder()) ? kNever : Instant();
  for (const GrantDevice& part : grant.devices) {
    const Device& device = device_at(devices_, part.device);
    since = std::max(since, device.sampled_at < now - kLongestGap ? kNever : device.watched_since);
  }
  return since;
}

// Returns whether the grant has become idle or busy.
bool GrantTable::note_activity(Grant& grant, bool may_work, Instant now) {
  Activity& activity = grant.activity;
  // Its work may be on another of its devices, so nothing is known past their oldest sample.
  Instant known_until = now;
  for (std::size_t i = 0; grant.devices.size() > 1 && i < grant.devices.size(); ++i) {
    known_until = std::min(known_until, device_at(devices_, grant.devices[i].device).sampled_at);
  }
  may_work = may_work || grant.state == GrantState::kAtGate || known_until < now - kLongestGap;
  activity.used_at = may_work ? now : std::min(activity.used_at, now);
  if (const bool rests = now - activity.used_at >= kRestsAfter;
      std::exchange(activity.rests, rests) != rests) {
    listener_.changed(grant, Change::kActivity);
  }
  const auto& idle_after_ms = grant.request.yield_when_idle_ms;
  // What a recalled holder does on the GPU may well be the checkpoint with which it yields.
  if (!idle_after_ms || grant.recall || grant.lingers()) {
    return false;
  }
  if (may_work) {
    return activity.made_idle && set_idle(grant.id, std::nullopt);
  }
  const Instant unused_since = std::max(activity.used_at, watched_since(grant, now));
  if (grant.idle || unused_since > known_until - clamp_span(*idle_after_ms)) {
    return false;
  }
  return set_idle(grant.id, Idle{}, true);
}

bool GrantTable::note_use(Device& device,
                          const std::optional<std::vector<std::uint32_t>>& active_pids,
                          Instant now) {
  const bool tells = active_pids && now - kLongestGap <= device.sampled_at;
  device.sampled_at = now;
  device.watched_since = tells ? std::min(device.watched_since, now) : kNever;
  const std::set<Holder> at_work =
      tells ? holders_at_work(device, *active_pids) : std::set<Holder>();
  bool matters = false;
  std::set<Holder> overrunning;
  for (const auto& [holder, grants] : device.holders) {
    const Bytes used = device.account.measured(holder);
    for (Grant* grant : grants) {
      // To allocate is to use the GPU. A restart knows of no use before its first sample.
      const Bytes before = std::exchange(device.part_of(*grant).used_bytes, used);
      const bool allocates = used != before && (before > 0 || device.watched_since < now);
      matters =
          note_activity(*grant, !tells || allocates || at_work.contains(holder), now) || matters;
    }
    raise_peak(device, *grants.front(), used);
    if (device.account.overrun(holder) > 0) {
      overrunning.insert(holder);
      if (!device.overrunning.contains(holder)) {
        listener_.noticed(device, device.overrun_of(holder));
        listener_.changed(*grants.front(), Change::kOverrun);
      }
    }
  }
  device.overrunning = std::move(overrunning);
  return matters;
}

}  // namespace gpuadmit::core
