// Decides one demand: which devices and how much, or why not. It changes nothing.
#pragma once

#include "core/schedule/queue_rule.h"
#include "core/schedule/refusal.h"

namespace gpuadmit::core {

struct Decision {
  std::vector<Device*> devices;  // by ordinal; empty where refused
  Bytes bytes = 0;               // to add on each
  RefusalReason reason = RefusalReason::kInsufficientMemory;
  bool waiting_can_help = true;
  // It lacks only held-back bytes, so it should not be refused before a sample.
  bool needs_sample = false;
  // A sample may bring a larger size, or clear the waiter ahead.
  bool gains_from_sample = false;
  const Waiter* ahead = nullptr;       // with kQueuedAhead
  const Grant* predecessor = nullptr;  // the lingering grant that it takes over
  std::string detail;                  // a cause that the reason alone does not tell

  [[nodiscard]] bool granted() const { return !devices.empty(); }
};

Decision decide(const Snapshot& snapshot, const QueueRule& rule, const Demand& demand);

// The lingering grant that the demand would take over, or null.
const Grant* predecessor_of(const Snapshot& snapshot, const Demand& demand);

// The most, up to `cap`, that the queue lets a new holder of priority 0 take on this device.
Bytes most_that_passes(const QueueRule& rule, Device& device, Bytes cap);

}  // namespace gpuadmit::core
