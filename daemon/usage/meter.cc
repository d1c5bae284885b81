#include "daemon/usage/meter.h"

#include <utility>

#include "daemon/usage/holder_use.h"

namespace gpuadmit::usage {
namespace {

using Seconds = std::chrono::duration<double>;
using core::gib_of;

Moment moment_of(core::Instant earlier, Moment now) {
  const Duration ago = std::chrono::floor<Duration>(now.instant - earlier);
  return {earlier, std::max(Duration::zero(), now.unix_time - ago)};
}

}  // namespace

void Meter::add(const Subject& subject, const Amounts& each_second, core::Instant from, Moment to) {
  if (from >= to.instant) {
    return;
  }
  Seconds left = to.instant - from;
  Seconds in_hour = to.unix_time % kHour;
  // Where the clock says that there was no earlier hour, the first has all the rest.
  for (std::int64_t hour = to.unix_time / kHour; left > Seconds::zero(); --hour, in_hour = kHour) {
    const Seconds part = hour > 0 ? std::min(left, in_hour) : left;
    Amounts amounts;
    amounts.add(each_second, part.count());
    hours_[hour].add(subject.user, subject.label, subject.device, amounts);
    left -= part;
  }
}

// No sample tells of the time in which the daemon was away. The first one stands for it, but only
// for the holders, since a stranger may have come at any time.
void Meter::start(core::Instant counted_until, Moment now) {
  for (const auto& [id, grant] : ledger_.grants()) {
    held_[id] = {std::max(counted_until, grant.created), grant.bytes};
    count_use_of(grant, counted_until, now);
  }
  use_counted_until_ = now.instant;
  waits_counted_until_ = counted_until;
}

void Meter::count_granted(const core::Grant& grant, Held& held, Moment now) {
  const Use who = core::use_of(grant.request, 0);
  for (const core::GrantDevice& part : grant.devices) {
    add({who.user, who.name, part.device}, {.granted = gib_of(held.bytes)}, held.since, now);
  }
  held = {now.instant, grant.bytes};
}

void Meter::count_use_of(const core::Grant& grant, core::Instant from, Moment now) {
  for (const core::GrantDevice& part : grant.devices) {
    if (part.used_bytes == 0) {
      continue;
    }
    // The grant that shows the use counts it from its own beginning, even if this one was first.
    const core::Grant* other = use_shown_in(ledger_, grant, part);
    const Use who = core::use_of(grant.request, 0);
    add({who.user, who.name, part.device}, {.used = gib_of(part.used_bytes)},
        std::max(from, grant.created), other == nullptr ? now : moment_of(other->created, now));
  }
}

void Meter::note(const core::Grant& grant, Moment now) {
  const auto entry = held_.try_emplace(grant.id, Held{now.instant}).first;
  count_granted(grant, entry->second, now);
  if (grant.ended()) {
    count_use_of(grant, use_counted_until_, now);
    held_.erase(entry);
  }
}

void Meter::count_waited(const core::Waiter& waiter, Moment now) {
  static const std::string any_device;
  const core::Request& request = waiter.request;
  const Use who = core::use_of(request, 0);
  add({who.user, who.name, request.devices.size() == 1 ? request.devices.front() : any_device},
      {.waited = 1}, std::max(waits_counted_until_, waiter.since), now);
}

void Meter::count_use(Moment now) {
  static const std::string unknown = kUnknownUser;
  const core::Instant from = std::exchange(use_counted_until_, now.instant);
  for (const auto& [id, grant] : ledger_.grants()) {
    count_use_of(grant, from, now);
  }
  for (const auto& device : ledger_.devices()) {
    for (const core::GpuProcess* process : device->strangers()) {
      add({process->user.empty() ? unknown : process->user, process->name, device->id},
          {.ungranted = gib_of(process->bytes)}, from, now);
    }
  }
}

Hours Meter::take(Moment now) {
  count_use(now);
  for (const auto& [id, grant] : ledger_.grants()) {
    count_granted(grant, held_.at(id), now);
  }
  for (const auto& [rank, waiter] : ledger_.queue()) {
    count_waited(waiter, now);
  }
  waits_counted_until_ = now.instant;
  return std::exchange(hours_, {});
}

}  // namespace gpuadmit::usage
