#include "core/grants/fair_share.h"

#include <cmath>
#include <numbers>

namespace gpuadmit::core {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr double kMeanLife = Seconds(kShareHalfLife).count() / std::numbers::ln2;
constexpr double kLeastKept = 1e-3;

}  // namespace

double FairShare::start_charge(Bytes bytes_on_all_gpus) { return 60 * gib_of(bytes_on_all_gpus); }

// Each moment of holding has faded by its own age, so the sum does not depend on when it is asked.
double FairShare::User::sum_at(Instant now) const {
  if (now <= as_of) {
    return sum;
  }
  const double faded = -std::expm1(-Seconds(now - as_of).count() / kMeanLife);
  return sum + faded * (gib_of(counted_bytes) * kMeanLife - sum);
}

FairShare::User& FairShare::changed(std::uint32_t uid) {
  if (changed_.empty() || changed_.back() != uid) {
    changed_.push_back(uid);
  }
  return users_[uid];
}

void FairShare::advance(Instant now) {
  for (const std::uint32_t uid : changed_) {
    User& user = users_.at(uid);
    user = {user.sum_at(now), now, user.bytes, user.bytes};
  }
  changed_.clear();
}

void FairShare::restore(std::uint32_t uid, double sum, Instant as_of) {
  User& user = users_[uid];
  user = {sum, as_of, user.bytes, user.bytes};
}

double FairShare::granted_lately(std::uint32_t uid, Instant now) const {
  const auto found = users_.find(uid);
  return found == users_.end() ? 0 : found->second.sum_at(now);
}

std::vector<std::pair<std::uint32_t, double>> FairShare::all(Instant now) {
  advance(now);
  std::erase_if(users_, [&](const auto& one) {
    return one.second.bytes == 0 && one.second.sum_at(now) < kLeastKept;
  });
  std::vector<std::pair<std::uint32_t, double>> sums;
  sums.reserve(users_.size());
  for (const auto& [uid, user] : users_) {
    sums.emplace_back(uid, user.sum_at(now));
  }
  return sums;
}

}  // namespace gpuadmit::core
