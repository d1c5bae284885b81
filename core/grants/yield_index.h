// Finds the grants that could yield, are asked to or linger, and the processes that are still
// freeing what was yielded.
#pragma once

#include "core/grants/device.h"

namespace gpuadmit::core {

// A process of a holder that has yielded. Its memory may take until that holder would have been
// late to show as free, and no other grant is recalled in its place meanwhile.
struct Freeing {
  Instant until;
  DeviceId device;
  ProcessId process;
  Bytes overrun = 0;  // its holder's, from before
  friend auto operator<=>(const Freeing&, const Freeing&) = default;
};

class YieldIndex {
 public:
  // Call it whenever a grant is new, or its state, idleness or recall has changed.
  void note(const Grant& grant);
  // Call it just before a grant shrinks or ends.
  void note_yield(const Grant& grant, const Devices& devices);

  // Forgets the processes whose time to free is over, and returns whether there were any.
  bool advance(Instant now);
  [[nodiscard]] Instant next_deadline() const {
    return freeing_.empty() ? kNever : freeing_.begin()->until;
  }
  void postpone_deadlines(Duration by);

  // Those that are preemptible, idle or recalled.
  [[nodiscard]] const std::map<GrantId, const Grant*>& recallable() const { return recallable_; }
  [[nodiscard]] const std::map<GrantId, const Grant*>& recalled() const { return recalled_; }
  [[nodiscard]] const std::set<Freeing>& freeing() const { return freeing_; }
  // Oldest first.
  [[nodiscard]] std::vector<const Grant*> lingering(const std::string& label) const;

 private:
  std::map<GrantId, const Grant*> recallable_;
  std::map<GrantId, const Grant*> recalled_;
  std::map<std::pair<std::string, GrantId>, const Grant*> lingering_;  // by label
  std::set<Freeing> freeing_;
};

}  // namespace gpuadmit::core
