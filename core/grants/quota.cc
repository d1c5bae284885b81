#include "core/grants/quota.h"

#include <algorithm>

namespace gpuadmit::core {
namespace {

Bytes one_context(const Record& record) { return record.resource_profile.terms.driver_fixed_bytes; }

Bytes quota_charge(const Record& record, const Share& share) {
  const Bytes taken = share.bytes + record.context_bytes(share.processes);
  return share.bytes == 0 ? 0 : std::max(taken, one_context(record));
}

}  // namespace

Quota::Quota(std::uint32_t uid, Bytes limit, const Devices& devices, const Stays& stays)
    : uid_(uid), limit_(limit) {
  const Stays counts = [&](const Grant& one) { return one.request.owner.uid == uid && stays(one); };
  for (const auto& device : devices) {
    const Device::Left left = device->left(counts);
    slots_[device.get()] = left.slots;
    for (const Share& share : left.shares) {
      used_ += quota_charge(*device->record, share);
      shares_[{device.get(), share.holder}] = share;
    }
  }
}

void Quota::count_strangers(const Devices& devices) {
  for (const auto& device : devices) {
    for (const GpuProcess* process : device->strangers()) {
      strangers_ += process->uid == uid_ ? process->bytes : 0;
    }
  }
  used_ += strangers_;
}

void Quota::set_share(const Device& device, Share& held, const Share& to) {
  used_ = used_ - quota_charge(*device.record, held) + quota_charge(*device.record, to);
  held = to;
}

void Quota::add(const Device& device, const Share& share, Slots slots) {
  Share& held = shares_[{&device, share.holder}];
  set_share(device, held,
            {share.holder, held.bytes + share.bytes, held.processes + share.processes});
  slots_.at(&device) += slots;
}

void Quota::remove(const Device& device, const Share& share, Slots slots) {
  Share& held = shares_.at({&device, share.holder});
  set_share(device, held,
            {share.holder, held.bytes - share.bytes, held.processes - share.processes});
  slots_.at(&device) -= slots;
}

bool Quota::allows(const Device& device, Slots slots) const {
  const Record& record = *device.record;
  const Slots& held = slots_.at(&device);
  const auto within_half = [](std::uint64_t more, std::uint64_t has, std::uint32_t all) {
    return more == 0 || has + more <= std::max(1U, all / 2);
  };
  return limit_ >= record.resource_profile.grantable_bytes ||
         (within_half(slots.attempts, held.attempts, record.max_active_attempts) &&
          within_half(slots.streams, held.streams, record.stream_pool_size));
}

Bytes Quota::room(const Device& device, const Claim& claim, Slots slots,
                  std::uint32_t gpu_count) const {
  const Record& record = *device.record;
  const auto found = shares_.find({&device, claim.holder});
  const Share held = found == shares_.end() ? Share{} : found->second;
  // The grant takes the place of the strangers that it adopts.
  Bytes adopted = 0;
  if (strangers_ > 0) {
    for (const ProcessTable::Entry* entry : device.account.processes().claimed(claim)) {
      adopted += !entry->holder && entry->process.uid == uid_ ? entry->process.bytes : 0;
    }
  }
  const Bytes limit = saturating_add(limit_, saturating_mul(adopted, gpu_count));
  const Bytes most = quota_charge(record, held) + saturating_sub(limit, used_) / gpu_count;
  if (most < one_context(record) || !allows(device, slots)) {
    return 0;
  }
  return saturating_sub(most, held.bytes + record.context_bytes(held.processes + claim.processes));
}

}  // namespace gpuadmit::core
