#include "daemon/usage/meter.h"

#include <utility>

namespace gpuadmit::usage {
namespace {

using Seconds = std::chrono::duration<double>;
using core::gib_of;

const std::string& label_of(const core::Request& request) {
  return !request.label.empty()   ? request.label
         : request.cgroup.empty() ? request.process_name
                                  : request.cgroup;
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

void Meter::start(core::Instant counted_until, Moment now) {
  held_.clear();
  for (const auto& [id, grant] : ledger_.grants()) {
    held_[id] = {std::max(counted_until, grant.created), grant.bytes};
  }
  waits_counted_until_ = counted_until;
  // No sample tells of the time in which the daemon was away. The first one stands for it, but only
  // for the holders, since a stranger may have come at any time.
  use_counted_until_ = now.instant;
  for (const auto& [id, grant] : ledger_.grants()) {
    count_used(grant, counted_until, now);
  }
}

void Meter::count_granted(const core::Grant& grant, Held& held, Moment now) {
  for (const core::GrantDevice& part : grant.devices) {
    add({grant.request.owner.user, label_of(grant.request), part.device},
        {.granted = gib_of(held.bytes)}, held.since, now);
  }
  held = {now.instant, grant.bytes};
}

// A holder's use stands in its oldest grant on each device.
void Meter::count_used(const core::Grant& grant, core::Instant from, Moment now) {
  for (const core::GrantDevice& part : grant.devices) {
    if (part.used_bytes == 0) {
      continue;
    }
    const core::Grant* first = ledger_.device(part.device)->first_grant_of(grant.holder());
    if (first == nullptr || first->id >= grant.id) {
      add({grant.request.owner.user, label_of(grant.request), part.device},
          {.used = gib_of(part.used_bytes)}, std::max(from, grant.created), now);
    }
  }
}

void Meter::note(const core::Grant& grant, Moment now) {
  const auto entry = held_.try_emplace(grant.id, Held{now.instant}).first;
  count_granted(grant, entry->second, now);
  if (grant.ended()) {
    count_used(grant, use_counted_until_, now);
    held_.erase(entry);
  }
}

void Meter::count_waited(const core::Waiter& waiter, Moment now) {
  static const std::string any_device;
  const core::Request& request = waiter.request;
  add({request.owner.user, label_of(request),
       request.devices.size() == 1 ? request.devices.front() : any_device},
      {.waited = 1}, std::max(waits_counted_until_, waiter.since), now);
}

void Meter::count_use(Moment now) {
  static const std::string unknown = kUnknownUser;
  const core::Instant from = std::exchange(use_counted_until_, now.instant);
  for (const auto& [id, grant] : ledger_.grants()) {
    count_used(grant, from, now);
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
