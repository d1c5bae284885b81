// One device as the ledger sees it: its record, condition, account, lanes and streams.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <vector>

#include "core/account/account.h"
#include "core/device/health.h"

namespace gpuadmit::core {

// Hands out the lowest free number.
class Lanes {
 public:
  [[nodiscard]] std::uint32_t lowest() const { return gaps_.empty() ? end_ : *gaps_.begin(); }
  void take(std::uint32_t lane);
  void give_back(std::uint32_t lane) { gaps_.insert(lane); }

 private:
  std::set<std::uint32_t> gaps_;
  std::uint32_t end_ = 0;
};

struct Device {
  DeviceId id;
  std::shared_ptr<const Record> record;
  Condition condition{Health::kUnknown, "waiting for its first sample"};
  Account account;
  std::map<GrantId, Grant*> grants;
  Lanes lanes;
  std::uint64_t streams = 0;
  std::set<HolderId> overrunning;  // already reported

  [[nodiscard]] bool open() const {
    return condition.health == Health::kHealthy && record->installed();
  }
  // Whether the request may use this device at all, by name and capability.
  [[nodiscard]] bool suits(const Request& request) const;
  [[nodiscard]] DeviceStatus status(const Claim& claim, std::size_t most_uses) const;
};

Use use_of(const Grant& grant);
Use overrun_of(const Grant& grant, Bytes bytes);

// In the order of their ordinals.
using Devices = std::vector<std::unique_ptr<Device>>;

}  // namespace gpuadmit::core
