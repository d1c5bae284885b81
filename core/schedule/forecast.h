// The devices and the quotas as they will stand once some holders have yielded and some waiters
// have been granted. It is the snapshot's what-if, for questions that change one grant at a time.
#pragma once

#include "core/account/account_forecast.h"
#include "core/schedule/snapshot.h"

namespace gpuadmit::core {

class Forecast {
 public:
  // With every grant as it is.
  explicit Forecast(const Snapshot& snapshot);

  // What the grant keeps. 0: it has ended.
  void set_kept(const Grant& grant, Bytes bytes);
  [[nodiscard]] Bytes kept(const Grant& grant) const;
  void add(const Addition& addition);
  // Whether the grant is to shrink, end or grow.
  [[nodiscard]] bool changes(const Grant& grant) const;

  // Nothing if so many bytes would not fit by the two rules, the attempts and the streams.
  // Otherwise the most that yet another holder could have.
  [[nodiscard]] std::optional<Bytes> room(const Device& device, const Demand& demand,
                                          Bytes bytes) const;
  // Whether they would, even if the demand's holder freed nothing of what it has given up.
  [[nodiscard]] bool can_spare(const Device& device, const Demand& demand, Bytes bytes) const;
  [[nodiscard]] bool has_quota(std::uint32_t uid) const { return snapshot_->quota(uid) != nullptr; }
  [[nodiscard]] bool quota_allows(const Device& device, const Demand& demand, Bytes bytes) const;

 private:
  struct Part {
    const Device* device = nullptr;
    AccountForecast account;
    Slots taken;
  };

  // Null for a user who has none.
  Quota* quota_to_change(std::uint32_t uid);

  const Snapshot* snapshot_;
  std::vector<Part> parts_;
  std::map<std::uint32_t, Quota> quotas_;  // by uid; those that differ from the snapshot's
  std::unordered_map<const Grant*, Bytes> kept_;
  std::set<const Grant*> growing_;
};

}  // namespace gpuadmit::core
