// What each user holds, against what a user may hold.
#pragma once

#include <map>
#include <optional>
#include <unordered_map>

#include "core/grants/grant.h"

namespace gpuadmit::core {

struct Limits {
  std::uint32_t waiters = 4096;
  std::uint32_t waiters_per_user = 1024;
  std::uint32_t grants = 16384;
  std::uint32_t grants_per_user = 8192;
  std::uint32_t request_ids = 50000;
  std::uint32_t request_ids_per_user = 10000;
  std::optional<Bytes> default_quota_bytes;
  std::map<std::uint32_t, Bytes> quota_bytes;  // by uid
};

class Quotas {
 public:
  explicit Quotas(const Limits& limits) : limits_(limits) {}

  struct Usage {
    Bytes bytes = 0;  // over all GPUs
    std::uint32_t grants = 0;
    std::uint32_t waiters = 0;
  };

  Usage& of(std::uint32_t uid) { return usage_[uid]; }
  [[nodiscard]] Usage usage(std::uint32_t uid) const {
    const auto found = usage_.find(uid);
    return found == usage_.end() ? Usage{} : found->second;
  }
  [[nodiscard]] Bytes quota(std::uint32_t uid) const {
    const auto found = limits_.quota_bytes.find(uid);
    return found == limits_.quota_bytes.end() ? limits_.default_quota_bytes.value_or(kMaxBytes)
                                              : found->second;
  }
  // What the quota leaves for each of the request's GPUs.
  [[nodiscard]] Bytes room(const Request& request) const {
    const std::uint32_t uid = request.owner.uid;
    return saturating_sub(quota(uid), usage(uid).bytes) / request.gpu_count;
  }
  [[nodiscard]] bool allows(const Request& request) const {
    return usage(request.owner.uid).grants < limits_.grants_per_user &&
           room(request) >= request.min_bytes;
  }

 private:
  const Limits& limits_;
  std::unordered_map<std::uint32_t, Usage> usage_;
};

}  // namespace gpuadmit::core
