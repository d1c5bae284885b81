// Decides one request: which devices and how much, or why not. It changes nothing.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "core/grants/device.h"
#include "core/grants/quotas.h"
#include "core/schedule/refusal.h"

namespace gpuadmit::core {

using Queue = std::map<Rank, Waiter>;

struct Verdict {
  std::vector<Device*> devices;  // by ordinal; empty where refused
  Bytes bytes = 0;
  RefusalReason reason = RefusalReason::kInsufficientMemory;
  bool waiting_can_help = true;
  // It lacks only held-back bytes, so it may not be refused before a sample.
  bool needs_sample = false;
  // A sample may bring a larger size, or clear the waiter ahead.
  bool gains_from_sample = false;
  std::string detail;  // a cause that the reason alone does not tell

  [[nodiscard]] bool granted() const { return !devices.empty(); }
};

class Placement {
 public:
  Placement(const Devices& devices, const Queue& queue, const Quotas& quotas)
      : devices_(devices), queue_(queue), quotas_(quotas) {}

  // `id` is the id that the grant would get.
  [[nodiscard]] Verdict decide(const Request& request, Rank rank, GrantId id) const;
  [[nodiscard]] Verdict decide_growth(const Grant& grant, std::vector<Device*> devices,
                                      Bytes bytes) const;
  // The most, up to `cap`, that the queue lets a new request of priority 0 take on this device.
  [[nodiscard]] Bytes most_that_passes(Device& device, const Claim& claim, Bytes cap) const;

 private:
  struct Candidate {
    Device* device = nullptr;
    Bytes now = 0;
    Bytes settled = 0;
  };
  // What a request, or the growth of a grant, would add to each of `devices`.
  struct Addition {
    Prospect prospect;
    std::uint32_t attempts = 0;
    std::uint32_t streams = 0;
    std::vector<Device*> devices;
  };

  [[nodiscard]] Verdict choose(const Request& request, Rank rank, const Claim& claim,
                               const std::vector<Candidate>& candidates, View view) const;
  [[nodiscard]] Verdict place(const Request& request, Rank rank, const Prospect& prospect,
                              const std::vector<Candidate>& candidates, View view) const;
  [[nodiscard]] bool may_pass_all(Rank rank, const Addition& addition) const;
  [[nodiscard]] bool may_pass(const Waiter& waiter, const Addition& addition) const;
  [[nodiscard]] bool would_fit(const Waiter& waiter, const Addition* addition) const;

  const Devices& devices_;
  const Queue& queue_;
  const Quotas& quotas_;
  // One waiter usually blocks many, and asking it first keeps a walk of the queue linear.
  mutable Rank last_blocker_;
};

}  // namespace gpuadmit::core
