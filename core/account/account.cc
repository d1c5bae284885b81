#include "core/account/account.h"

#include <algorithm>
#include <utility>

#include "core/base/check.h"

namespace gpuadmit::core {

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

Account::Sums Account::charge(const Holding& holding, View view) const {
  Part part = holding.live;
  if (view == View::kNow) {
    part = {part.bytes + holding.held.bytes, part.processes + holding.held.processes,
            part.count + holding.held.count};
  }
  if (part.count == 0) {
    return {.freed = holding.measured};
  }
  const Bytes needed = record_->need(part.bytes, part.processes);
  Bytes measured = holding.measured;
  if (view == View::kAfterSample && holding.held.count > 0) {
    const Bytes given_up =
        record_->need(part.bytes + holding.held.bytes, part.processes + holding.held.processes) -
        needed;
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
  Outlook outlook{.others = sums_[index(view)],
                  .orphans = orphans_,
                  .foreign = foreign_,
                  .stranger_contexts = stranger_contexts_};
  const Entries taken = processes_.claimed(claim);
  const bool apart = leaves_remains(claim.holder, taken);
  if (const auto own = holdings_.find(claim.holder); own != holdings_.end() && !apart) {
    outlook.own = own->second;
    outlook.others -= charge(own->second, view);
  }
  if (claim.replaces) {
    outlook.others -= charge(holdings_.at(*claim.replaces), view);
  }
  std::map<Holder, Holding> donors;
  for (const ProcessTable::Entry* entry : taken) {
    const Bytes bytes = entry->process.bytes;
    outlook.own.measured += bytes;
    if (!entry->holder) {
      (entry->orphan ? outlook.orphans : outlook.foreign) -= bytes;
      outlook.stranger_contexts -= entry->contexts();
      continue;
    }
    const Holder& from = *entry->holder;
    Holding& donor = from == claim.holder && !apart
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
  return sums.granted + record_->context_bytes(sums.contexts) + sums.overrun + outlook.orphans +
         outlook.foreign;
}

bool Account::has_context_for(const Claim& claim, View view) const {
  if (!is_exclusive()) {
    return true;
  }
  const Part& has = live_holding(claim.holder).live;
  if (has.count > 0 &&
      has.processes + claim.processes <= std::max<std::uint64_t>(1, has.processes)) {
    return true;
  }
  const Outlook with = outlook(claim, view);
  return with.others.contexts + charge(with.own, view).contexts + with.stranger_contexts <= 1;
}

bool Account::is_newcomer(const Claim& claim) const {
  return !claim.replaces && !holdings_.contains(claim.holder) && processes_.claimed(claim).empty();
}

Bytes Account::most(const Claim& claim, Bytes cap, View view) const {
  if (!is_newcomer(claim)) {
    return solve_rules(claim, cap, view);
  }
  std::optional<NewcomersMost>& known = newcomers_most_[index(view)];
  if (!known || known->processes != claim.processes) {
    known = {claim.processes, solve_rules(claim, kMaxBytes, view)};
  }
  // A newcomer has no overrun, so every size below its most fits too.
  return std::min(cap, known->bytes);
}

Bytes Account::solve_rules(const Claim& claim, Bytes cap, View view) const {
  if (!has_context_for(claim, view)) {
    return 0;
  }
  Outlook with = outlook(claim, view);
  const DeviceResourceProfile& profile = record_->resource_profile;

  // Each rule solved for the new bytes, leaving out the claimant's own overrun, which they lessen.
  const Sums own = charge(with.own, view);
  Sums sums = with.others;
  sums += {.granted = own.granted, .contexts = own.contexts};
  const Bytes by_ledger = saturating_sub(profile.grantable_bytes, ledger_charge(sums, with));
  const Bytes room = saturating_sub(
      free_.bytes() + with.others.freed + with.own.measured,
      with.others.unallocated + record_->kept_free() + record_->need(0, own.contexts));
  const Bytes by_device = saturating_sub(profile.terms.largest_budget(room), own.granted);
  const Bytes bytes = std::min({cap, by_ledger, by_device});

  with.own.live.bytes += bytes;
  sums = with.others;
  sums += charge(with.own, view);
  const bool holds = ledger_charge(sums, with) <= profile.grantable_bytes &&
                     sums.unallocated + record_->kept_free() <= free_.bytes() + sums.freed;
  return holds ? bytes : 0;
}

void Account::explain(const Claim& claim, DeviceStatus& status) const {
  const Outlook with = outlook(claim, View::kNow);
  const Sums& now = sums_[index(View::kNow)];
  const Sums& later = sums_[index(View::kAfterSample)];
  const std::uint64_t contexts = with.others.contexts + charge(with.own, View::kNow).contexts;
  status.granted_bytes = later.granted;
  status.used_bytes = later.measured + std::min(free_.credited(), later.unallocated);
  status.held_back_bytes = now.granted - later.granted;
  status.context_bytes = record_->context_bytes(now.contexts);
  status.own_context_bytes = record_->context_bytes(contexts) - status.context_bytes;
  status.overrun_bytes = now.overrun;
  status.orphan_bytes = with.orphans;
  status.foreign_bytes = with.foreign;
  status.free_bytes = free_.reported();
  status.unallocated_bytes = saturating_sub(now.unallocated, free_.credited());
  status.kept_free_bytes = record_->kept_free();
  status.available_bytes = most(claim, kMaxBytes, View::kNow);

  Sums sums = with.others;
  sums += charge(with.own, View::kNow);
  status.limited_by_free =
      has_context_for(claim, View::kNow) &&
      status.available_bytes <
          saturating_sub(record_->resource_profile.grantable_bytes, ledger_charge(sums, with));

  const Entries own = processes_.claimed(claim);
  for (const auto& [pid, entry] : processes_.by_pid()) {
    if (!entry.holder && std::ranges::find(own, &entry) == own.end()) {
      status.uses.push_back(entry.use());
    }
  }
}

template <class Change>
void Account::edit(const Holder& holder, Change change) {
  newcomers_most_ = {};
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
  const Entries taken = processes_.claimed(claim);
  if (leaves_remains(claim.holder, taken)) {
    set_remains_apart(claim.holder);
  }
  edit(claim.holder, [&](Holding& holding) {
    holding.live.bytes += bytes;
    holding.live.processes += claim.processes;
    holding.live.count += grants;
  });
  if (!taken.empty()) {
    processes_.move(taken, claim.holder);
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
      processes_.leave_behind(share.holder, begun_);
    }
  });
}

bool Account::mostly_held_back() const {
  return most({}, kMaxBytes, View::kNow) < most({}, kMaxBytes, View::kAfterSample) / 2;
}

const Account::Holding& Account::live_holding(const Holder& holder) const {
  static constexpr Holding kNone;
  const auto found = holdings_.find(holder);
  return found == holdings_.end() || found->second.live.count == 0 ? kNone : found->second;
}

Standing Account::standing_of(const Holder& holder) const {
  const Holding& own = live_holding(holder);
  return {{holder, own.live.bytes, own.live.processes},
          {holder, own.live.bytes + own.held.bytes, own.live.processes + own.held.processes},
          own.measured};
}

// What a holder uses and has yet to allocate is together what it needs, with its overrun.
Account::Totals Account::live_totals() const {
  const Sums& live = sums_[index(View::kAfterSample)];
  return {live.granted + live.overrun, live.measured + live.unallocated, live.contexts};
}

Bytes Account::measured(const Holder& holder) const { return live_holding(holder).measured; }

Bytes Account::overrun(const Holder& holder) const {
  return charge(live_holding(holder), View::kNow).overrun;
}

// Whether processes that the holder's ended grants left behind would stay behind after a new one.
// Their use must not pass for that of the new grant, which has yet to allocate.
bool Account::leaves_remains(const Holder& holder, const Entries& taken) const {
  const auto found = holdings_.find(holder);
  const auto is_own = [&](const ProcessTable::Entry* one) { return one->holder == holder; };
  return found != holdings_.end() && found->second.live.count == 0 &&
         std::cmp_greater(found->second.listed, std::ranges::count_if(taken, is_own));
}

void Account::set_remains_apart(const Holder& holder) {
  const Holder remains = Remains{++last_remains_};
  auto holding = holdings_.extract(holder);
  holding.key() = remains;
  holdings_.insert(std::move(holding));
  for (HeldBack& held : held_back_) {
    held.share.holder = held.share.holder == holder ? remains : held.share.holder;
  }
  processes_.rename(holder, remains);
}

}  // namespace gpuadmit::core
