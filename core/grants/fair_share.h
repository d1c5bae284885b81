// How much each user has been granted lately: bytes over time, halved each week.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "core/base/time.h"

namespace gpuadmit::core {

inline constexpr Duration kShareHalfLife = std::chrono::days(7);

inline double gib_of(Bytes bytes) { return static_cast<double>(bytes) / kGiB; }

// Its sums are in GiB-seconds.
class FairShare {
 public:
  // A grant counts for a minute as soon as it is asked for or made. So users who have had equally
  // much take turns, even if no time passes between their grants.
  static double start_charge(Bytes bytes_on_all_gpus);

  // These three take effect at the next advance().
  void add(std::uint32_t uid, Bytes bytes) { changed(uid).bytes += bytes; }
  void remove(std::uint32_t uid, Bytes bytes) { changed(uid).bytes -= bytes; }
  void charge_start(std::uint32_t uid, Bytes bytes) { changed(uid).sum += start_charge(bytes); }
  void advance(Instant now);
  // After the grants, which then count from that time on.
  void restore(std::uint32_t uid, double sum, Instant as_of);

  [[nodiscard]] double granted_lately(std::uint32_t uid, Instant now) const;
  // Of all users for whom that is still worth keeping. It forgets the others.
  std::vector<std::pair<std::uint32_t, double>> all(Instant now);

 private:
  struct User {
    double sum = 0;
    Instant as_of = kNever;
    Bytes counted_bytes = 0;  // held since then
    Bytes bytes = 0;

    [[nodiscard]] double sum_at(Instant now) const;
  };

  User& changed(std::uint32_t uid);

  std::unordered_map<std::uint32_t, User> users_;
  std::vector<std::uint32_t> changed_;
};

}  // namespace gpuadmit::core
