#include "core/account/projection.h"

#include <algorithm>
#include <span>

namespace gpuadmit::core {
namespace {

using Prospects = std::span<const Prospect* const>;
using Moves = std::map<const ProcessTable::Entry*, const Holder*>;

Account::Totals totals_of(const Record& record, Bytes bytes, std::uint64_t processes,
                          Bytes overrun) {
  return {bytes + overrun, record.need(bytes, processes) + overrun,
          std::max<std::uint64_t>(1, processes)};
}

// Where the processes that move would end up, after a grant to each prospect in turn.
Moves moves_for(const ProcessTable& processes, Prospects prospects) {
  Moves moves;
  for (const Prospect* prospect : prospects) {
    const Claim& claim = prospect->claim;
    for (const ProcessTable::Entry* entry : processes.claimed(claim)) {
      const Holder*& to = moves.try_emplace(entry, &claim.holder).first->second;
      to = ProcessTable::would_leave(*entry, *to, claim) ? &claim.holder : to;
    }
  }
  return moves;
}

Bytes overrun_after(const Account& account, const Holder& holder, Prospects prospects,
                    const Moves& moves) {
  if (prospects.empty()) {
    return account.overrun(holder);
  }
  Standing standing = account.standing_of(holder);
  for (const auto& [entry, to] : moves) {
    const Bytes bytes = entry->process.bytes;
    standing.measured += *to == holder ? bytes : 0;
    standing.measured -= standing.charged.bytes > 0 && entry->holder == holder ? bytes : 0;
  }
  for (const Prospect* prospect : prospects) {
    if (prospect->claim.holder == holder) {
      standing.charged.bytes += prospect->bytes;
      standing.charged.processes += prospect->claim.processes;
    }
  }
  return standing.overrun(account.record());
}

}  // namespace

Load::Load(const Account& account)
    : record_(&account.record()),
      charged_(account.orphan_bytes() +
               (record_->memory_ownership.partition_bytes ? 0 : account.foreign_bytes())),
      needed_(record_->kept_free()),
      free_(account.free_without_holders()),
      stranger_contexts_(account.stranger_contexts()),
      is_exclusive_(account.is_exclusive()) {}

void Load::add(const Account::Totals& totals) {
  charged_ += totals.charged;
  needed_ += totals.needed;
  contexts_ += totals.contexts;
}

void Load::add(const Share& share, Bytes overrun) {
  add(totals_of(*record_, share.bytes, share.processes, overrun));
}

void Load::add_newcomer(const Prospect& prospect) {
  add(totals_of(*record_, prospect.bytes, prospect.claim.processes, 0));
}

void Load::remove(const Share& share, Bytes overrun) {
  const Account::Totals totals = totals_of(*record_, share.bytes, share.processes, overrun);
  charged_ -= totals.charged;
  needed_ -= totals.needed;
  contexts_ -= totals.contexts;
}

void Load::remove_stranger(const ProcessTable::Entry& stranger) {
  const bool is_charged = stranger.orphan || !record_->memory_ownership.partition_bytes;
  charged_ -= is_charged ? stranger.process.bytes : 0;
  free_ += stranger.process.bytes;
  stranger_contexts_ -= stranger.contexts();
}

std::optional<Bytes> Load::room() const {
  const DeviceResourceProfile& profile = record_->resource_profile;
  if (charged_ + record_->context_bytes(contexts_) > profile.grantable_bytes || needed_ > free_) {
    return std::nullopt;
  }
  if (const std::uint64_t all = contexts_ + stranger_contexts_; is_exclusive_ && all > 0) {
    return all == 1 ? std::optional<Bytes>(0) : std::nullopt;
  }
  return std::min(
      saturating_sub(profile.grantable_bytes, charged_ + record_->context_bytes(contexts_ + 1)),
      profile.terms.largest_budget(saturating_sub(free_, needed_ + record_->need(0, 1))));
}

void add_to(std::vector<Share>& shares, const Prospect& prospect) {
  const auto found = std::ranges::find(shares, prospect.claim.holder, &Share::holder);
  Share& share = found == shares.end() ? shares.emplace_back(Share{prospect.claim.holder}) : *found;
  share.bytes += prospect.bytes;
  share.processes += prospect.claim.processes;
}

std::optional<Bytes> room_beside(const Account& account, std::vector<Share> staying,
                                 const Prospect* passer, const Prospect& asker) {
  Load load(account);
  // Only a prospect that meets another's share or processes needs the long way.
  const bool are_one_holder = passer != nullptr && passer->claim.holder == asker.claim.holder;
  std::array<const Prospect*, 2> meeting{};
  std::size_t count = 0;
  for (const Prospect* one : {passer, &asker}) {
    if (one == nullptr) {
      continue;
    }
    if (!are_one_holder && account.is_newcomer(one->claim) &&
        std::ranges::count(staying, one->claim.holder, &Share::holder) == 0) {
      load.add_newcomer(*one);
    } else {
      add_to(staying, *one);
      meeting[count++] = one;
    }
  }
  const Prospects prospects(meeting.data(), count);
  const Moves moves = moves_for(account.processes(), prospects);
  for (const auto& [entry, to] : moves) {
    if (!entry->holder) {
      load.remove_stranger(*entry);
    }
  }
  for (const Share& share : staying) {
    load.add(share, overrun_after(account, share.holder, prospects, moves));
  }
  return load.room();
}

Bytes size_as_newcomer(const Account& account, const Prospect& prospect) {
  const Claim& claim = prospect.claim;
  const Bytes bytes = prospect.bytes + account.record().context_bytes(claim.processes);
  if (std::holds_alternative<Lease>(claim.holder) &&
      account.standing_of(claim.holder).charged.bytes == 0) {
    return bytes;
  }
  // The driver's bookkeeping is rounded down to whole thousands of a holder's bytes, so an addition
  // can cost one step more. The holder's overrun and the processes that it adopts may stay too.
  return bytes + 1000 + account.overrun(claim.holder) + account.processes().claimed_bytes(claim);
}

}  // namespace gpuadmit::core
