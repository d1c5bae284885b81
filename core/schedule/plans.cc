#include "core/schedule/plans.h"

namespace gpuadmit::core {
namespace {

void yield_in(Forecast& forecast, const GrantTable& grants, const Plan& plan, bool late_ones) {
  for (const Yield& yield : plan.yields) {
    const Grant* grant = grants.find(yield.grant);
    if (grant != nullptr && grant->late() == late_ones &&
        yield.keep_bytes < forecast.kept(*grant)) {
      forecast.set_kept(*grant, yield.keep_bytes);
    }
  }
}

}  // namespace

void Plans::refresh() {
  stages_.clear();
  entries_.clear();
  present_.reset();
}

Plans::Entry Plans::entry_of(const Waiter& planned) const {
  Entry entry{planned, snapshot_.demand_of(planned)};
  for (const DeviceId& id : planned.plan.value().devices) {
    if (Device* device = find_device(snapshot_.devices, id)) {
      entry.devices.push_back(device);
    }
  }
  return entry;
}

const std::list<Plans::Entry>& Plans::all() const {
  if (entries_.empty()) {
    for (const auto& [place, waiter] : queue_.planned()) {
      entries_.push_back(entry_of(*waiter));
    }
  }
  return entries_;
}

const Forecast& Plans::present() const {
  return present_ ? *present_ : present_.emplace(snapshot_);
}

void Plans::carry_out(const Entry& entry, Forecast& forecast) const {
  yield_in(forecast, snapshot_.grants, *entry.demand.plan, false);
  forecast.add(entry.addition());
}

Forecast Plans::forecast_for(const Demand& demand) const {
  Forecast forecast = present();
  for (const Entry& entry : all()) {
    if (entry.demand.rank.priority >= demand.rank.priority && entry.demand.plan != demand.plan) {
      carry_out(entry, forecast);
    }
  }
  return forecast;
}

std::vector<Plans::Stage> Plans::stages_without(const Plan* plan) const {
  std::vector<Stage> stages;
  Forecast forecast = present();
  for (const Entry& entry : all()) {
    if (entry.demand.plan != plan) {
      carry_out(entry, forecast);
      stages.push_back({entry, forecast});
      yield_in(stages.back().forecast, snapshot_.grants, *entry.demand.plan, true);
    }
  }
  return stages;
}

const Waiter* Plans::robbed_by(const Addition& addition) const {
  const Demand& asker = addition.demand;
  if (const Grant* own = asker.growing; own != nullptr && own->recall) {
    if (const Waiter* waiter = queue_.find(own->recall->waiter_arrival)) {
      return waiter;
    }
  }
  if (queue_.planned().empty()) {
    return nullptr;
  }
  auto stages = stages_.find(asker.plan);
  if (stages == stages_.end()) {
    stages = stages_.emplace(asker.plan, stages_without(asker.plan)).first;
  }
  const Device& device = *addition.devices.back();
  for (const auto& [entry, forecast] : stages->second) {
    if (entry.demand.rank.priority < asker.rank.priority) {
      break;
    }
    const bool is_there = std::ranges::count(entry.devices, &device) > 0;
    const bool shares_quota = entry.demand.request.owner.uid == asker.request.owner.uid;
    if ((asker.growing != nullptr && forecast.kept(*asker.growing) < asker.growing->bytes) ||
        (is_there && !forecast.can_spare(device, asker, addition.bytes)) ||
        (shares_quota && !forecast.quota_allows(device, asker, addition.bytes))) {
      return &entry.waiter;
    }
  }
  return nullptr;
}

}  // namespace gpuadmit::core
