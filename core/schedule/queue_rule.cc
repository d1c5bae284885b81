#include "core/schedule/queue_rule.h"

#include "core/schedule/blockers.h"

namespace gpuadmit::core {
namespace {

Stays passers_of(const Waiter& waiter) {
  return
      [&waiter](const Grant& grant) { return waiter.passed_by(grant) || grant.id == waiter.grows; };
}

bool can_hold(const Waiter& waiter, const Demand& demand) {
  return !waiter.request.dry_run &&
         (!waiter.grows || (demand.growing != nullptr && waiter.asked_to_wait()));
}

// Whether the asker would count among the waiter's passers.
bool would_pass(const Waiter& waiter, const Demand& asker) {
  return waiter.rank() < asker.rank &&
         (asker.growing == nullptr ? !waiter.could_preempt(asker.request)
                                   : waiter.passed_by(*asker.growing));
}

// Plans count as passers from when they are made. An asker need not count those that it may undo,
// nor, once it has a plan, those that came after that one and counted it.
std::vector<Addition> planned_passers(const Plans& plans, const Waiter& waiter,
                                      const Addition* asker) {
  std::vector<Addition> found;
  for (const Plans::Entry& entry : plans.all()) {
    const bool is_askers = asker != nullptr && entry.demand.plan == asker->demand.plan;
    if ((is_askers && asker->is_planned) ||
        (asker != nullptr && entry.demand.rank.priority < asker->demand.rank.priority)) {
      break;
    }
    if (!is_askers && would_pass(waiter, entry.demand)) {
      found.push_back(entry.addition());
    }
  }
  return found;
}

bool quota_allows(const Snapshot& snapshot, const Demand& demand) {
  const QuotaRoom room = snapshot.quota_room(demand);
  std::uint32_t allowed = 0;
  return std::ranges::any_of(snapshot.devices, [&](const auto& device) {
    return device->could_ever_serve(demand.request) && room.on(*device) >= demand.min_bytes &&
           ++allowed == demand.request.gpu_count;
  });
}

}  // namespace

void QueueRule::refresh() {
  lists_.clear();
  last_listed_.reset();
}

void QueueRule::note_arrival(const Waiter& waiter) {
  if (is_listed(waiter.rank()) && holds(waiter)) {
    list(waiter);
  }
}

void QueueRule::note_leaving(const Waiter& waiter) {
  if (is_listed(waiter.rank())) {
    refresh();
  }
}

// Holding is of no use to a waiter that the end of other holders' grants would not serve.
bool QueueRule::holds(const Waiter& waiter) const {
  if (waiter.hold.stepped_aside) {
    return false;
  }
  const Demand demand = snapshot_.demand_of(waiter);
  return can_hold(waiter, demand) && quota_allows(snapshot_, demand) &&
         snapshot_.would_fit(demand, demand.own_grants());
}

std::optional<Hold> QueueRule::next_hold(const Waiter& waiter, Instant now) const {
  Hold hold = waiter.hold;
  const GrantId next_grant = snapshot_.grants.next_id();
  if (!hold.stepped_aside) {
    if (now < hold.end(snapshot_.limits.hold)) {
      return std::nullopt;
    }
    hold = {hold.began, next_grant, hold.doublings, true};
  }
  const Demand demand = snapshot_.demand_of(waiter);
  const Stays earlier = [&](const Grant& grant) {
    return grant.seniority() < hold.first_later_grant;
  };
  if (can_hold(waiter, demand) && quota_allows(snapshot_, demand) &&
      snapshot_.would_fit(demand, earlier)) {
    return Hold{now, next_grant, hold.doublings + 1};
  }
  return waiter.hold.stepped_aside ? std::nullopt : std::optional(hold);
}

// Goes through up to `count` more of the waiters before `rank`. Returns whether there were any.
bool QueueRule::list_more(std::size_t count, Rank rank) const {
  auto next = last_listed_ ? waiters_.upper_bound(*last_listed_) : waiters_.begin();
  std::size_t seen = 0;
  for (; seen < count && next != waiters_.end() && next->first < rank; ++next, ++seen) {
    last_listed_ = next->first;
    if (holds(next->second)) {
      list(next->second);
    }
  }
  return seen > 0;
}

void QueueRule::list(const Waiter& waiter) const {
  const Demand demand = snapshot_.demand_of(waiter);
  std::vector<std::pair<const Device*, std::optional<Room>>> rooms;
  rooms.reserve(snapshot_.devices.size());
  const Stays passers = passers_of(waiter);
  const std::vector<Addition> planned = planned_passers(plans_, waiter, nullptr);
  std::size_t fitting = 0;
  for (const auto& device : snapshot_.devices) {
    if (device->could_ever_serve(waiter.request)) {
      rooms.emplace_back(device.get(), Snapshot::room(*device, demand, passers, nullptr, planned));
      fitting += rooms.back().second ? 1U : 0U;
    }
  }
  // If its passers have outgrown what it left them, nothing more may pass on any of its devices.
  const bool fits = fitting >= waiter.request.gpu_count;
  const std::size_t spare = saturating_sub(fitting, waiter.request.gpu_count);
  for (const auto& [device, left] : rooms) {
    // An asker need not count every plan, so the waiter may have room here after all.
    if (fits && !left && planned.empty()) {
      continue;
    }
    const Room room = fits ? left.value_or(Room{}) : Room{};
    std::vector<List>& lists = lists_[device];
    lists.resize(std::max(lists.size(), spare + 1));
    List& own = lists[spare];
    own.likeliest = room.bytes < own.least.bytes ? own.entries.size() : own.likeliest;
    own.least = {std::min(own.least.bytes, room.bytes), std::min(own.least.streams, room.streams)};
    own.entries.push_back({&waiter, room});
  }
}

bool QueueRule::blocks(const Waiter& waiter, const Addition& addition) const {
  const Demand& asker = addition.demand;
  return would_pass(waiter, asker) &&
         (!addition.is_planned || waiter.request.priority > asker.rank.priority) &&
         !snapshot_.would_fit(snapshot_.demand_of(waiter), passers_of(waiter), &addition,
                              planned_passers(plans_, waiter, &addition)) &&
         !waits_for(snapshot_, waiter, asker);
}

const Waiter* QueueRule::blocker(const Addition& addition) const {
  const Waiter* robbed = plans_.robbed_by(addition);
  return robbed != nullptr ? robbed : delayed_by(addition);
}

// One blocker is enough, and in a long queue it is usually near the front. The steps double, so
// that a request that passes everyone searches the lists only a few times.
const Waiter* QueueRule::delayed_by(const Addition& addition) const {
  const Waiter* found = listed_blocker(addition);
  for (std::size_t step = 8; found == nullptr && list_more(step, addition.demand.rank); step *= 2) {
    found = listed_blocker(addition);
  }
  return found;
}

const Waiter* QueueRule::listed_blocker(const Addition& addition) const {
  const Demand& asker = addition.demand;
  const auto found = lists_.find(addition.devices.back());
  if (found == lists_.end()) {
    return nullptr;
  }
  const Bytes bytes = size_as_newcomer(found->first->account, {asker.claim, addition.bytes});
  const auto exceeds = [&](const Room& room) {
    return bytes > room.bytes || asker.slots.streams > room.streams;
  };
  const auto is_blocker = [&](const Entry& entry) {
    return exceeds(entry.room) && blocks(*entry.waiter, addition);
  };
  // A waiter is delayed only if it loses more devices than it has to spare.
  std::vector<List>& lists = found->second;
  for (std::size_t spare = 0; spare < std::min(lists.size(), addition.devices.size()); ++spare) {
    List& own = lists[spare];
    if (!exceeds(own.least)) {
      continue;
    }
    auto entry = own.entries.begin() + static_cast<std::ptrdiff_t>(own.likeliest);
    entry = is_blocker(*entry) ? entry : std::ranges::find_if(own.entries, is_blocker);
    if (entry != own.entries.end()) {
      own.likeliest = static_cast<std::size_t>(entry - own.entries.begin());
      return entry->waiter;
    }
  }
  return nullptr;
}

}  // namespace gpuadmit::core
