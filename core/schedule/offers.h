// What grants could give back, in the order of preference, and the least of it that a waiter needs.
#pragma once

#include "core/schedule/forecast.h"

namespace gpuadmit::core {

// One way for a grant to yield. An idle grant can have two: to shrink, and to end.
struct Offer {
  const Grant* grant = nullptr;
  Bytes keep_bytes = 0;

  [[nodiscard]] bool is_open_to(const Request& request) const;
  // Whether its holder would have to yield to that request, and could not decline.
  [[nodiscard]] bool is_preempted_by(const Request& request) const {
    return keep_bytes == 0 && request.preempts(grant->request);
  }
};

// The best first: what has been asked already, which harms nobody more; then shrinking before
// stopping, idle before busy, the lower priority, the lower worth and the youngest. A late holder
// comes last.
std::vector<Offer> offers_of(const std::vector<const Grant*>& grants);

struct Selection {
  std::vector<Yield> yields;     // by grant
  std::vector<Device*> devices;  // all on which the demand then fits, the best first
};

// Takes offers in their order until the demand fits on enough of `devices`, and then puts back each
// that is not needed, the last first. It passes over the grants that `forecast` changes already.
std::optional<Selection> least_set(const Forecast& forecast, const Demand& demand,
                                   const std::vector<Device*>& devices,
                                   std::span<const Offer> offers);

}  // namespace gpuadmit::core
