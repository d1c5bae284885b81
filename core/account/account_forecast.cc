#include "core/account/account_forecast.h"

#include <algorithm>

namespace gpuadmit::core {
namespace {

void enlarge(Share& share, Bytes bytes, std::uint64_t processes) {
  share.bytes += bytes;
  share.processes += processes;
}

}  // namespace

AccountForecast::AccountForecast(const Account& account, const std::vector<Share>& holders)
    : account_(&account), load_(account) {
  for (const Share& share : holders) {
    load_.add(share, account.overrun(share.holder));
  }
}

AccountForecast::Holding AccountForecast::holding_of(const Holder& holder) const {
  const auto found = changed_.find(holder);
  return found != changed_.end() ? found->second
                                 : Holding{account_->granted(holder), account_->charged(holder),
                                           account_->measured(holder)};
}

Bytes AccountForecast::overrun_of(const Holding& holding) const {
  return saturating_sub(holding.measured,
                        account_->record().need(holding.covered.bytes, holding.covered.processes));
}

void AccountForecast::swap_in(const Holding& before, const Holding& after, Load& load) const {
  if (before.share.bytes > 0) {
    load.remove(before.share, overrun_of(before));
  }
  if (after.share.bytes > 0) {
    load.add(after.share, overrun_of(after));
  }
}

void AccountForecast::set(const Holding& before, const Holding& after) {
  swap_in(before, after, load_);
  changed_.insert_or_assign(after.share.holder, after);
}

void AccountForecast::expect_freed(ProcessId process, Bytes overrun) {
  const auto& listed = account_->processes().by_pid();
  const auto found = listed.find(process.pid);
  if (found == listed.end() || found->second.process.id != process) {
    return;
  }
  const ProcessTable::Entry& entry = found->second;
  if (entry.holder && !entry.orphan) {
    const Holding before = holding_of(*entry.holder);
    set(before, {before.share, before.covered,
                 before.measured - saturating_sub(overrun_of(before), overrun)});
  } else if (moved_.try_emplace(&entry).second && !entry.holder) {
    load_.remove_stranger(entry);
  }
}

void AccountForecast::remove(const Share& share) {
  const Holding before = holding_of(share.holder);
  Holding after = before;
  after.share.bytes -= share.bytes;
  after.share.processes -= share.processes;
  set(before, after);
}

void AccountForecast::put_back(const Share& share) {
  const Holding before = holding_of(share.holder);
  Holding after = before;
  enlarge(after.share, share.bytes, share.processes);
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

std::vector<AccountForecast::Holding> AccountForecast::admit(const Prospect& prospect,
                                                             Load& load) const {
  const Claim& claim = prospect.claim;
  std::vector<Holding> changes = {holding_of(claim.holder)};
  enlarge(changes[0].share, prospect.bytes, claim.processes);
  enlarge(changes[0].covered, prospect.bytes, claim.processes);
  for (const ProcessTable::Entry* entry : claimed(claim)) {
    const auto moved = moved_.find(entry);
    const std::optional<Holder> from = moved != moved_.end() ? moved->second : entry->holder;
    changes[0].measured += entry->process.bytes;
    if (!from) {
      load.remove_stranger(*entry);
    } else if (moved != moved_.end() || !entry->orphan) {
      const auto known =
          std::ranges::find(changes, *from, [](const Holding& one) { return one.share.holder; });
      Holding& donor = known != changes.end() ? *known : changes.emplace_back(holding_of(*from));
      donor.measured = saturating_sub(donor.measured, entry->process.bytes);
    }
  }
  for (const Holding& after : changes) {
    swap_in(holding_of(after.share.holder), after, load);
  }
  return changes;
}

void AccountForecast::add(const Prospect& prospect) {
  for (const Holding& after : admit(prospect, load_)) {
    changed_.insert_or_assign(after.share.holder, after);
  }
  for (const ProcessTable::Entry* entry : claimed(prospect.claim)) {
    moved_[entry] = prospect.claim.holder;
  }
}

std::optional<Bytes> AccountForecast::room_after(const Prospect& prospect) const {
  Load load = load_;
  admit(prospect, load);
  return load.room();
}

bool AccountForecast::fits_unfreed(const Prospect& prospect) const {
  Load load = load_;
  const Holding expected = admit(prospect, load).front();
  Bytes measured = account_->measured(prospect.claim.holder);
  for (const ProcessTable::Entry* entry : account_->processes().claimed(prospect.claim)) {
    measured += entry->process.bytes;
  }
  swap_in(expected, {expected.share, expected.share, measured}, load);
  return load.room().has_value();
}

}  // namespace gpuadmit::core
