// Why a grant ended.
#pragma once

#include <string>

namespace gpuadmit {

// The numbers are those of the API and the store.
enum class EndReason {
  kUnknown,
  kReleased,
  kProcessExited,
  kLeaseExpired,
  kDeviceFaulted,
  kDeviceReset,
  kRebooted,
  kAbandoned,
  kCgroupRemoved,
};

struct Ending {
  EndReason reason = EndReason::kUnknown;
  std::string message;
};

}  // namespace gpuadmit
