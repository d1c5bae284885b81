// What the waiters' plans count on, which is kept for them. A plan counts on its own yields and on
// those of the plans before it, and never on a later one's.
#pragma once

#include <list>

#include "core/schedule/forecast.h"
#include "core/schedule/queue.h"

namespace gpuadmit::core {

class Plans {
 public:
  struct Entry {
    const Waiter& waiter;
    Demand demand;
    std::vector<Device*> devices;

    [[nodiscard]] Addition addition() const { return {demand, demand.min_bytes, devices, true}; }
  };

  Plans(const Snapshot& snapshot, const Queue& queue) : snapshot_(snapshot), queue_(queue) {}

  // Call it after any change to the snapshot or to a plan.
  void refresh();

  [[nodiscard]] Entry entry_of(const Waiter& planned) const;
  // By priority, and then by age.
  [[nodiscard]] const std::list<Entry>& all() const;
  // With nothing changed.
  [[nodiscard]] const Forecast& present() const;
  // Carries the plan out in the forecast, except that a late holder stays as it is.
  void carry_out(const Entry& entry, Forecast& forecast) const;
  // After the plans that the demand may not undo, without its own.
  [[nodiscard]] Forecast forecast_for(const Demand& demand) const;
  // A waiter whose plan counts on what the addition would take, or null. Only a higher priority may
  // take that. All but the addition's last device have passed before.
  [[nodiscard]] const Waiter* robbed_by(const Addition& addition) const;

 private:
  // A plan, and all that it counts on.
  struct Stage {
    const Entry& entry;
    Forecast forecast;
  };

  [[nodiscard]] std::vector<Stage> stages_without(const Plan* plan) const;

  const Snapshot& snapshot_;
  const Queue& queue_;
  mutable std::list<Entry> entries_;
  mutable std::optional<Forecast> present_;
  mutable std::map<const Plan*, std::vector<Stage>> stages_;  // by the plan that they leave out
};

}  // namespace gpuadmit::core
