// A refusal: an answer with its reason and its arithmetic.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "../device/device_status.h"
#include "../grants/ending.h"

namespace gpuadmit {

// The numbers are those of the API.
enum class RefusalReason {
  kInsufficientMemory = 1,
  kNeverFits,
  kNoFreeAttempt,
  kNoFreeStreams,
  kQueuedAhead,
  kQueueFull,
  kWaitElapsed,
  kDeviceUnavailable,
  kQuota,
  kGrantEnded,
  kClosing,
  kWouldDeadlock,
};

struct Refusal {
  RefusalReason reason = RefusalReason::kInsufficientMemory;
  bool waiting_can_help = false;
  std::string message;
  std::vector<DeviceStatus> devices;  // describe() gives their arithmetic as text
  std::optional<Ending> ending;       // with kGrantEnded, where the daemon knows it
};

}  // namespace gpuadmit
