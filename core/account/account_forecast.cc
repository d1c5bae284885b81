#include "core/account/account_forecast.h"

#include <algorithm>

namespace gpuadmit::core {
namespace {

void enlarge(Share& share, Bytes bytes, std::uint64_t processes) {
  share.bytes += bytes;
  share.processes += processes;
}

}  // namespace

AccountForecast::AccountForecast(const Account& account) : account_(&account), load_(account) {
  load_.add(account.live_totals());
}

Standing AccountForecast::standing_of(const Holder& holder) const {
  const auto found = changed_.find(holder);
  return found != changed_.end() ? found->second : account_->standing_of(holder);
}

void AccountForecast::swap_in(const Standing& before, const Standing& after, Load& load) const {
  if (before.granted.bytes > 0) {
    load.remove(before.granted, before.overrun(account_->record()));
  }
  if (after.granted.bytes > 0) {
    load.add(after.granted, after.overrun(account_->record()));
  }
}

void AccountForecast::set(const Standing& before, const Standing& after) {
  swap_in(before, after, load_);
  changed_.insert_or_assign(after.granted.holder, after);
}

void AccountForecast::expect_freed(ProcessId process, Bytes overrun) {
  const auto& listed = account_->processes().by_pid();
  const auto found = listed.find(process.pid);
  if (found == listed.end() || found->second.process.id != process) {
    return;
  }
  const ProcessTable::Entry& entry = found->second;
  if (entry.holder && !entry.orphan) {
    const Standing before = standing_of(*entry.holder);
    set(before, {before.granted, before.charged,
                 before.measured - saturating_sub(before.overrun(account_->record()), overrun)});
  } else if (moved_.try_emplace(&entry).second && !entry.holder) {
    load_.remove_stranger(entry);
  }
}

void AccountForecast::remove(const Share& share) {
  const Standing before = standing_of(share.holder);
  Standing after = before;
  after.granted.bytes -= share.bytes;
  after.granted.processes -= share.processes;
  set(before, after);
}

void AccountForecast::put_back(const Share& share) {
  const Standing before = standing_of(share.holder);
  Standing after = before;
  enlarge(after.granted, share.bytes, share.processes);
  set(before, after);
}

std::vector<const ProcessTable::Entry*> AccountForecast::claimed(const Claim& claim) const {
  std::vector<const ProcessTable::Entry*> found = account_->processes().claimed(claim);
  std::erase_if(found, [&](const ProcessTable::Entry* entry) {
    const auto moved = moved_.find(entry);
    return moved != moved_.end() && (!moved->second || moved->second == claim.holder ||
                                     !ProcessTable::would_leave(*entry, *moved->second, claim));
  });
  return found;
}

std::vector<Standing> AccountForecast::admit(const Prospect& prospect, Load& load) const {
  const Claim& claim = prospect.claim;
  std::vector<Standing> changes = {standing_of(claim.holder)};
  enlarge(changes[0].granted, prospect.bytes, claim.processes);
  enlarge(changes[0].charged, prospect.bytes, claim.processes);
  for (const ProcessTable::Entry* entry : claimed(claim)) {
    const auto moved = moved_.find(entry);
    const std::optional<Holder> from = moved != moved_.end() ? moved->second : entry->holder;
    changes[0].measured += entry->process.bytes;
    if (!from) {
      load.remove_stranger(*entry);
    } else if (moved != moved_.end() || !entry->orphan) {
      const auto known =
          std::ranges::find(changes, *from, [](const Standing& one) { return one.granted.holder; });
      Standing& donor = known != changes.end() ? *known : changes.emplace_back(standing_of(*from));
      donor.measured = saturating_sub(donor.measured, entry->process.bytes);
    }
  }
  for (const Standing& after : changes) {
    swap_in(standing_of(after.granted.holder), after, load);
  }
  return changes;
}

void AccountForecast::add(const Prospect& prospect) {
  for (const Standing& after : admit(prospect, load_)) {
    changed_.insert_or_assign(after.granted.holder, after);
  }
  for (const ProcessTable::Entry* entry : claimed(prospect.claim)) {
    moved_[entry] = prospect.claim.holder;
  }
}

bool AccountForecast::is_newcomer(const Claim& claim) const {
  return account_->is_newcomer(claim) && !changed_.contains(claim.holder);
}

std::optional<Bytes> AccountForecast::room_after(const Prospect& prospect) const {
  Load load = load_;
  if (is_newcomer(prospect.claim)) {
    load.add_newcomer(prospect);
  } else {
    admit(prospect, load);
  }
  return load.room();
}

bool AccountForecast::fits_unfreed(const Prospect& prospect) const {
  const Claim& claim = prospect.claim;
  if (is_newcomer(claim)) {
    return room_after(prospect).has_value();
  }
  Load load = load_;
  const Standing expected = admit(prospect, load).front();
  const Bytes measured =
      account_->measured(claim.holder) + account_->processes().claimed_bytes(claim);
  swap_in(expected, {expected.granted, expected.granted, measured}, load);
  return load.room().has_value();
}

}  // namespace gpuadmit::core
