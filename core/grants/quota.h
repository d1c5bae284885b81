// What one user takes from the others, against that user's quota. On each device a holder counts
// with its bytes and its further contexts, and never with less than one context.
#pragma once

#include "core/grants/device.h"

namespace gpuadmit::core {

class Quota {
 public:
  // Counts those of the user's grants that stay.
  Quota(std::uint32_t uid, Bytes limit, const Devices& devices, const Stays& stays);
  // Also counts what the user's processes use without a grant.
  void count_strangers(const Devices& devices);

  // For a forecast. Only what was counted may be removed.
  void add(const Device& device, const Share& share, Slots slots);
  void remove(const Device& device, const Share& share, Slots slots);

  // The most that the claim may add here, as one of `gpu_count` devices that each get an equal
  // part of what is left.
  [[nodiscard]] Bytes room(const Device& device, const Claim& claim, Slots slots,
                           std::uint32_t gpu_count) const;
  // A user whose quota is smaller than a device may have half of its attempts and of its streams.
  [[nodiscard]] bool allows(const Device& device, Slots slots) const;
  [[nodiscard]] Bytes limit() const { return limit_; }
  [[nodiscard]] Bytes used() const { return used_; }
  // The part of used() that has no grant.
  [[nodiscard]] Bytes used_by_strangers() const { return strangers_; }

 private:
  void set_share(const Device& device, Share& held, const Share& to);

  std::uint32_t uid_;
  Bytes limit_;
  Bytes used_ = 0;
  Bytes strangers_ = 0;
  std::map<const Device*, Slots> slots_;
  std::map<std::pair<const Device*, Holder>, Share> shares_;
};

}  // namespace gpuadmit::core
