#include "core/account/projection.h"

#include <algorithm>

namespace gpuadmit::core {

void add_to(std::vector<Share>& shares, const Prospect& prospect) {
  const auto found = std::ranges::find(shares, prospect.claim.holder, &Share::holder);
  Share& share = found == shares.end() ? shares.emplace_back(Share{prospect.claim.holder}) : *found;
  share.bytes += prospect.bytes;
  share.processes += prospect.claim.processes;
}

std::optional<Bytes> room_beside(const Account& account, std::vector<Share> staying,
                                 const Prospect* passer, const Prospect& asker) {
  const Record& record = account.record();
  const auto moved = account.processes().claimed_in_turn(
      passer == nullptr ? nullptr : &passer->claim, asker.claim);
  Bytes orphans = account.orphan_bytes();
  Bytes foreign = account.foreign_bytes();
  Bytes free = account.free_without_holders();
  for (const auto& [entry, to] : moved) {
    if (!entry->holder) {
      (entry->orphan ? orphans : foreign) -= entry->process.bytes;
      free += entry->process.bytes;
    }
  }

  const std::array<const Prospect*, 2> prospects = {passer, &asker};
  const auto overrun_then = [&](const Holder& holder) {
    Share all = account.charged(holder);
    Bytes measured = account.measured(holder);
    for (const auto& [entry, to] : moved) {
      measured += to == holder ? entry->process.bytes : 0;
      measured -= all.bytes > 0 && entry->holder == holder ? entry->process.bytes : 0;
    }
    for (const Prospect* one : prospects) {
      if (one != nullptr && one->claim.holder == holder) {
        all = {holder, all.bytes + one->bytes, all.processes + one->claim.processes};
      }
    }
    return saturating_sub(measured, record.need(all.bytes, all.processes));
  };
  for (const Prospect* one : prospects) {
    if (one != nullptr) {
      add_to(staying, *one);
    }
  }
  Bytes charged = orphans + (record.memory_ownership.partition_bytes ? 0 : foreign);
  Bytes needed = record.kept_free();
  std::uint64_t contexts = 0;
  for (const Share& share : staying) {
    const Bytes overrun = overrun_then(share.holder);
    charged += share.bytes + overrun;
    needed += record.need(share.bytes, share.processes) + overrun;
    contexts += std::max<std::uint64_t>(1, share.processes);
  }
  const DeviceResourceProfile& profile = record.resource_profile;
  if (charged + record.context_bytes(contexts) > profile.grantable_bytes || needed > free) {
    return std::nullopt;
  }
  return std::min(
      saturating_sub(profile.grantable_bytes, charged + record.context_bytes(contexts + 1)),
      profile.terms.largest_budget(saturating_sub(free, needed + record.need(0, 1))));
}

Bytes size_as_newcomer(const Account& account, const Prospect& prospect) {
  const Claim& claim = prospect.claim;
  Bytes bytes = prospect.bytes + account.record().context_bytes(claim.processes);
  if (std::holds_alternative<Lease>(claim.holder) && account.charged(claim.holder).bytes == 0) {
    return bytes;
  }
  // The driver's bookkeeping is rounded down to whole thousands of a holder's bytes, so an addition
  // can cost one step more. The holder's overrun and the processes that it adopts may stay too.
  bytes += 1000 + account.overrun(claim.holder);
  for (const ProcessTable::Entry* entry : account.processes().claimed(claim)) {
    bytes += entry->process.bytes;
  }
  return bytes;
}

}  // namespace gpuadmit::core
