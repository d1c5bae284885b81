// The settings by which the ledger decides.
#pragma once

#include <map>
#include <optional>

#include "core/base/units.h"

namespace gpuadmit::core {

// Owns the grants that are bound to pods. No real user can have this uid.
inline constexpr std::uint32_t kPodsUid = std::numeric_limits<std::uint32_t>::max();
inline constexpr const char* kPodsUser = "kubernetes";

struct Limits {
  std::uint32_t waiters = 4096;
  std::uint32_t waiters_per_user = 1024;
  std::uint32_t grants = 16384;
  std::uint32_t grants_per_user = 8192;
  std::uint32_t request_ids = 50000;
  std::uint32_t request_ids_per_user = 10000;
  std::optional<Bytes> default_quota_bytes;
  std::map<std::uint32_t, Bytes> quota_bytes;  // by uid
  Duration hold = std::chrono::minutes(30);    // above 0; kForever: no waiter steps aside
  bool fair_share = false;
  bool count_foreign = false;  // against the quota of its user

  [[nodiscard]] std::optional<Bytes> quota_of(std::uint32_t uid) const {
    if (uid == kPodsUid) {
      return std::nullopt;  // the cluster has quotas of its own
    }
    const auto found = quota_bytes.find(uid);
    return found == quota_bytes.end() ? default_quota_bytes : found->second;
  }
};

}  // namespace gpuadmit::core
