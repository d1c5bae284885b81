// The two rules. account_processes.cc decides whose the measured bytes are.
#include "core/account/account.h"

#include <algorithm>

#include "core/base/check.h"
#include "core/device/capacity.h"

namespace gpuadmit::core {
namespace {

constexpr std::array<View, 2> kViews = {View::kNow, View::kSettled};

constexpr std::size_t index(View view) { return static_cast<std::size_t>(view); }

}  // namespace

HolderId holder_of(const Request& request, GrantId id) {
  return request.process ? HolderId{*request.process} : HolderId{.lease = id};
}

Account::Sums& Account::Sums::operator+=(const Sums& other) {
  granted += other.granted;
  contexts += other.contexts;
  overrun += other.overrun;
  unallocated += other.unallocated;
  measured += other.measured;
  freed += other.freed;
  return *this;
}

Account::Sums& Account::Sums::operator-=(const Sums& other) {
  invariant(granted >= other.granted && contexts >= other.contexts && overrun >= other.overrun &&
                unallocated >= other.unallocated && measured >= other.measured &&
                freed >= other.freed,
            "the sums contain each holder's charge");
  granted -= other.granted;
  contexts -= other.contexts;
  overrun -= other.overrun;
  unallocated -= other.unallocated;
  measured -= other.measured;
  freed -= other.freed;
  return *this;
}

void Account::set_record(std::shared_ptr<const Record> record) {
  record_ = std::move(record);
  recount();
}

// The first context is in the driver's share already.
Bytes Account::context_bytes(std::uint64_t contexts) const {
  const Bytes fixed = record_->resource_profile.terms.driver_fixed_bytes;
  return std::min(saturating_mul(saturating_sub(contexts, 1), fixed), kMaxDeviceBytes);
}

Bytes Account::need(Bytes granted, std::uint64_t processes) const {
  const Bytes driver = std::min(record_->resource_profile.terms.bytes(granted, 0), kMaxDeviceBytes);
  return granted + driver + context_bytes(processes);
}

Bytes Account::kept_free() const {
  return record_->backend_reserve_bytes + record_->resource_profile.host_floor_bytes;
}

Account::Sums Account::charge(const Holding& holding, View view) const {
  Part part = holding.live;
  if (view == View::kNow) {
    part = {part.bytes + holding.held.bytes, part.processes + holding.held.processes,
            part.count + holding.held.count};
  }
  if (part.count == 0) {
    return {.freed = holding.measured};
  }
  const Bytes needed = need(part.bytes, part.processes);
  Bytes measured = holding.measured;
  if (view == View::kSettled && holding.held.count > 0) {
    const Bytes given_up =
        need(part.bytes + holding.held.bytes, part.processes + holding.held.processes) - needed;
    measured -= std::min(saturating_sub(measured, needed), given_up);
  }
  return {.granted = part.bytes,
          .contexts = std::max<std::uint64_t>(1, part.processes),
          .overrun = saturating_sub(measured, needed),
          .unallocated = saturating_sub(needed, measured),
          .measured = measured,
          .freed = holding.measured - measured};
}

Account::Outlook Account::outlook(const Claim& claim, View view) const {
  Outlook outlook{.others = sums_[index(view)], .orphans = orphans_, .foreign = foreign_};
  const std::vector<const Tracked*> taken = claimed(claim);
  const bool anew = begins_anew(claim.holder, taken);
  if (const auto own = holdings_.find(claim.holder); own != holdings_.end() && !anew) {
    outlook.own = own->second;
    outlook.others -= charge(own->second, view);
  }
  std::map<HolderId, Holding> donors;
  for (const Tracked* tracked : taken) {
    const Bytes bytes = tracked->process.bytes;
    outlook.own.measured += bytes;
    if (!tracked->holder) {
      (tracked->orphan ? outlook.orphans : outlook.foreign) -= bytes;
      continue;
    }
    const HolderId& from = *tracked->holder;
    Holding& donor = from == claim.holder && !anew
                         ? outlook.own
                         : donors.try_emplace(from, holdings_.at(from)).first->second;
    donor.measured -= bytes;
  }
  for (const auto& [holder, donor] : donors) {
    outlook.others -= charge(holdings_.at(holder), view);
    outlook.others += charge(donor, view);
  }
  if (record_->memory_ownership.partition_bytes) {
    outlook.foreign = 0;
  }
  outlook.own.live.processes += claim.processes;
  ++outlook.own.live.count;
  return outlook;
}

// The left side of the ledger rule.
Bytes Account::ledger_charge(const Sums& sums, const Outlook& outlook) const {
  return sums.granted + context_bytes(sums.contexts) + sums.overrun + outlook.orphans +
         outlook.foreign;
}

Bytes Account::most(const Claim& claim, Bytes cap, View view) const {
  Outlook with = outlook(claim, view);
  const DeviceResourceProfile& profile = record_->resource_profile;

  // Each rule solved for the new bytes, leaving out the claimant's own overrun, which they lessen.
  const Sums own = charge(with.own, view);
  Sums sums = with.others;
  sums += {.granted = own.granted, .contexts = own.contexts};
  const Bytes by_ledger = saturating_sub(profile.grantable_bytes, ledger_charge(sums, with));
  const Bytes room = saturating_sub(free_ + with.others.freed + with.own.measured,
                                    with.others.unallocated + kept_free() + need(0, own.contexts));
  const Bytes by_device = saturating_sub(profile.terms.largest_budget(room), own.granted);
  const Bytes bytes = std::min({cap, by_ledger, by_device});

  with.own.live.bytes += bytes;
  sums = with.others;
  sums += charge(with.own, view);
  const bool holds = ledger_charge(sums, with) <= profile.grantable_bytes &&
                     sums.unallocated + kept_free() <= free_ + sums.freed;
  return holds ? bytes : 0;
}

bool Account::fits_beside(std::vector<Share> staying, const Prospect* passer,
                          const Prospect& waiter) const {
  const std::map<const Tracked*, HolderId> moved = claimed_in_turn(passer, waiter);
  Outlook left{.orphans = orphans_, .foreign = foreign_};
  Bytes room = free_ + sums_[index(View::kNow)].measured;
  for (const auto& [tracked, to] : moved) {
    if (!tracked->holder) {
      (tracked->orphan ? left.orphans : left.foreign) -= tracked->process.bytes;
      room += tracked->process.bytes;
    }
  }
  if (record_->memory_ownership.partition_bytes) {
    left.foreign = 0;
  }

  const std::array<const Prospect*, 2> prospects = {passer, &waiter};
  // What a holder uses beyond all its grants stays for as long as one of them does.
  const auto overrun_then = [&](const HolderId& holder) {
    const auto found = holdings_.find(holder);
    const bool holds = found != holdings_.end() && found->second.live.count > 0;
    Holding holding = holds ? found->second : Holding{};
    for (const Prospect* one : prospects) {
      if (one != nullptr && one->claim.holder == holder) {
        holding.live = {holding.live.bytes + one->bytes,
                        holding.live.processes + one->claim.processes, holding.live.count + 1};
      }
    }
    for (const auto& [tracked, to] : moved) {
      holding.measured += to == holder ? tracked->process.bytes : 0;
      holding.measured -= holds && tracked->holder == holder ? tracked->process.bytes : 0;
    }
    return charge(holding, View::kNow).overrun;
  };
  for (const Prospect* one : prospects) {
    if (one != nullptr) {
      staying.push_back({one->claim.holder, one->bytes, one->claim.processes});
    }
  }
  std::ranges::sort(staying, {}, &Share::holder);
  Sums sums;
  Bytes needed = 0;
  for (auto share = staying.begin(); share != staying.end();) {
    const HolderId holder = share->holder;
    Part part;
    for (; share != staying.end() && share->holder == holder; ++share) {
      part.bytes += share->bytes;
      part.processes += share->processes;
    }
    const Bytes over = overrun_then(holder);
    sums += {part.bytes, std::max<std::uint64_t>(1, part.processes), over};
    needed += need(part.bytes, part.processes) + over;
  }
  return ledger_charge(sums, left) <= record_->resource_profile.grantable_bytes &&
         needed + kept_free() <= room;
}

void Account::explain(const Claim& claim, DeviceStatus& status) const {
  const Outlook with = outlook(claim, View::kNow);
  const Sums& now = sums_[index(View::kNow)];
  const Sums& settled = sums_[index(View::kSettled)];
  const std::uint64_t contexts = with.others.contexts + charge(with.own, View::kNow).contexts;
  status.granted_bytes = settled.granted;
  status.used_bytes = settled.measured;
  status.held_back_bytes = now.granted - settled.granted;
  status.context_bytes = context_bytes(now.contexts);
  status.own_context_bytes = context_bytes(contexts) - status.context_bytes;
  status.overrun_bytes = now.overrun;
  status.orphan_bytes = with.orphans;
  status.foreign_bytes = with.foreign;
  status.free_bytes = free_;
  status.unallocated_bytes = now.unallocated;
  status.kept_free_bytes = kept_free();
  status.available_bytes = most(claim, kMaxBytes, View::kNow);

  Sums sums = with.others;
  sums += charge(with.own, View::kNow);
  status.limited_by_free =
      status.available_bytes <
      saturating_sub(record_->resource_profile.grantable_bytes, ledger_charge(sums, with));

  const std::vector<const Tracked*> own = claimed(claim);
  for (const auto& [pid, tracked] : processes_) {
    if (!tracked.holder && std::ranges::find(own, &tracked) == own.end()) {
      status.uses.push_back(use_of(tracked));
    }
  }
}

template <class Change>
void Account::edit(const HolderId& holder, Change change) {
  Holding& holding = holdings_[holder];
  for (const View view : kViews) {
    sums_[index(view)] -= charge(holding, view);
  }
  change(holding);
  for (const View view : kViews) {
    sums_[index(view)] += charge(holding, view);
  }
}

void Account::add(const Claim& claim, Bytes bytes, std::uint32_t grants) {
  const std::vector<const Tracked*> taken = claimed(claim);
  if (begins_anew(claim.holder, taken)) {
    set_past_aside(claim.holder);
  }
  edit(claim.holder, [&](Holding& holding) {
    holding.live.bytes += bytes;
    holding.live.processes += claim.processes;
    holding.live.count += grants;
  });
  for (const Tracked* found : taken) {
    Tracked& tracked = processes_.at(found->process.id.pid);
    tracked.holder = claim.holder;
    tracked.orphan = false;
  }
  if (!taken.empty()) {
    ++revision_;
    recount();
  }
}

void Account::hold_back(const Share& share, std::uint32_t grants) {
  const bool merges = needs_new_sample() && held_back_.back().share.holder == share.holder;
  if (merges) {
    held_back_.back().share.bytes += share.bytes;
    held_back_.back().share.processes += share.processes;
  } else {
    held_back_.push_back({begun_, share});
  }
  edit(share.holder, [&](Holding& holding) {
    invariant(holding.live.bytes >= share.bytes && holding.live.count >= grants,
              "a holder gives back only what it was granted");
    holding.live = {holding.live.bytes - share.bytes, holding.live.processes - share.processes,
                    holding.live.count - grants};
    holding.held = {holding.held.bytes + share.bytes, holding.held.processes + share.processes,
                    holding.held.count + (merges ? 0 : 1)};
    holding.changed_at = begun_;
    if (holding.live.count == 0 && holding.listed > 0) {
      leave_behind(share.holder);
    }
  });
}

bool Account::mostly_held_back() const {
  return most({}, kMaxBytes, View::kNow) < most({}, kMaxBytes, View::kSettled) / 2;
}

Bytes Account::measured(const HolderId& holder) const {
  const auto found = holdings_.find(holder);
  return found == holdings_.end() || found->second.live.count == 0 ? 0 : found->second.measured;
}

Bytes Account::overrun(const HolderId& holder) const {
  const auto found = holdings_.find(holder);
  return found == holdings_.end() ? 0 : charge(found->second, View::kNow).overrun;
}

void Account::recount() {
  for (auto& [holder, holding] : holdings_) {
    holding.measured = holding.listed = 0;
  }
  orphans_ = foreign_ = 0;
  for (const auto& [pid, tracked] : processes_) {
    const Bytes bytes = tracked.process.bytes;
    if (tracked.holder) {
      Holding& holding = holdings_.at(*tracked.holder);
      holding.measured += bytes;
      ++holding.listed;
    } else {
      (tracked.orphan ? orphans_ : foreign_) += bytes;
    }
  }
  sums_ = {};
  for (const auto& [holder, holding] : holdings_) {
    for (const View view : kViews) {
      sums_[index(view)] += charge(holding, view);
    }
  }
}

}  // namespace gpuadmit::core
