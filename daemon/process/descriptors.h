// The limit on open files. Connections get the upper half of the numbers, and pidfds most of the
// rest.
#pragma once

#include <fcntl.h>
#include <sys/resource.h>

#include <algorithm>

#include "os/files.h"

namespace gpuadmit::daemon {

inline constexpr rlim_t kUsefulDescriptors = 65536;

inline int descriptor_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<int>(std::min(limit.rlim_cur, kUsefulDescriptors));
}

// Raises the limit as far as is allowed and useful. Call it before any thread starts: growing the
// kernel's table later stalls the process for milliseconds.
inline void reserve_descriptors() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = std::max(limit.rlim_cur, std::min(limit.rlim_max, kUsefulDescriptors));
  setrlimit(RLIMIT_NOFILE, &limit);
  const os::Fd any(open("/dev/null", O_RDONLY | O_CLOEXEC));
  const os::Fd highest(fcntl(any.get(), F_DUPFD_CLOEXEC, descriptor_limit() - 1));
}

}  // namespace gpuadmit::daemon
