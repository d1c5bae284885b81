// What the coordinator tells the metrics as it goes.
#pragma once

#include <chrono>
#include <optional>

#include "core/grants/grant.h"
#include "core/schedule/refusal.h"

namespace gpuadmit::daemon {

class DecisionObserver {
 public:
  using Seconds = std::chrono::duration<double>;
  virtual ~DecisionObserver() = default;

  // An Acquire or a Resize has its answer: a grant, or a refusal with this reason.
  virtual void answered(std::optional<RefusalReason> refusal, Seconds waited) = 0;
  // The ledger took this long over an Acquire, without the commit that its batch shares.
  virtual void decided(Seconds took) = 0;
  virtual void recalled(const core::Recall& recall) = 0;
  virtual void became_late() = 0;
};

}  // namespace gpuadmit::daemon
