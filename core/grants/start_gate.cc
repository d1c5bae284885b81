#include "core/grants/start_gate.h"

#include <algorithm>
#include <set>
#include <utility>

namespace gpuadmit::core {

void StartGate::note(Grant& grant) {
  const bool in_line = grant.state == GrantState::kAtGate || grant.state == GrantState::kStarting;
  changed_ |= in_line ? line_.emplace(grant.id, &grant).second : line_.erase(grant.id) > 0;
}

bool StartGate::is_free_for(const Grant& grant) const {
  return std::ranges::none_of(line_, [&](const auto& other) {
    return std::ranges::find_first_of(grant.devices, other.second->devices, {},
                                      &GrantDevice::device,
                                      &GrantDevice::device) != grant.devices.end();
  });
}

std::vector<Grant*> StartGate::take_due() {
  std::vector<Grant*> due;
  if (!std::exchange(changed_, false)) {
    return due;
  }
  // A grant that waits blocks later ones too, so that one on several devices gets its turn.
  std::set<std::string_view> taken;
  for (const GrantState state : {GrantState::kStarting, GrantState::kAtGate}) {
    for (const auto& [id, grant] : line_) {
      bool is_due = state == GrantState::kAtGate;
      for (const GrantDevice& part : grant->devices) {
        is_due = grant->state == state && taken.insert(part.device).second && is_due;
      }
      if (is_due) {
        due.push_back(grant);
      }
    }
  }
  return due;
}

}  // namespace gpuadmit::core
