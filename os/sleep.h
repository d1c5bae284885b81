// A sleep that another thread can cut short.
#pragma once

#include <condition_variable>
#include <mutex>
#include <stop_token>

#include "core/base/units.h"

namespace gpuadmit::os {

// Returns false if it was stopped first.
inline bool sleep_for(Duration duration, const std::stop_token& stop = {}) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, duration, [] { return false; });
  return !stop.stop_requested();
}

}  // namespace gpuadmit::os
