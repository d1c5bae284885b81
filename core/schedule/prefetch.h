// Hints to the processor for a pass over the queue. A few thousand waiters outgrow its nearer
// caches, and without these the pass would stall on each. No decision depends on them.
#pragma once

#include <span>

#include "core/schedule/waiter.h"

namespace gpuadmit::core {

// `coming` are the waiters after the one that is being tried. A pointer can be followed only once
// it has been fetched, so each waiter comes in three steps. Unless this function is inlined, GCC
// takes it for one without effect and drops the call.
[[gnu::always_inline]] inline void prefetch(std::span<Waiter* const> coming) {
  constexpr std::size_t kCacheLine = 64;
  if (coming.size() < 3) {
    return;
  }
  for (std::size_t offset = 0; offset < sizeof(Waiter); offset += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const char*>(coming[2]) + offset);
  }
  __builtin_prefetch(coming[1]->calls.data());
  __builtin_prefetch(coming[1]->request.devices.data());
  for (const DeviceId& id : coming[0]->request.devices) {
    __builtin_prefetch(id.data());
  }
}

}  // namespace gpuadmit::core
