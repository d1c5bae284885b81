// The order in which grants may start: one at a time on each device, oldest first.
#pragma once

#include <map>

#include "core/grants/grant.h"

namespace gpuadmit::core {

class StartGate {
 public:
  // Call it whenever a grant is new or its state has changed.
  void note(Grant& grant);
  // Whether no grant is starting, or waits to, on any of a new grant's devices.
  [[nodiscard]] bool is_free_for(const Grant& grant) const;
  // The grants whose turn has come since this was last called.
  std::vector<Grant*> take_due();

 private:
  std::map<GrantId, Grant*> line_;  // at the gate, or starting
  bool changed_ = false;
};

}  // namespace gpuadmit::core
