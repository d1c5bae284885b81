#include "core/schedule/planner.h"

#include "core/schedule/placement.h"

namespace gpuadmit::core {
namespace {

bool counts_on_late_holder(const GrantTable& grants, const Plan& plan) {
  return std::ranges::any_of(plan.yields,
                             [&](const Yield& one) { return grants.find(one.grant)->late(); });
}

bool is_offered(const Grant& grant, Bytes keep_bytes, const Request& to) {
  const bool could_shrink =
      grant.idle && grant.idle->keep_bytes == keep_bytes && keep_bytes < grant.bytes;
  return (keep_bytes == 0 || could_shrink) && Offer{&grant, keep_bytes}.is_open_to(to);
}

}  // namespace

std::vector<Yield> recalled_for(const GrantTable& grants, Arrival waiter) {
  std::vector<Yield> yields;
  for (const auto& [id, grant] : grants.yielding().recalled()) {
    if (const Recall& recall = grant->recall.value(); recall.waiter_arrival == waiter) {
      yields.push_back({id, recall.keep_bytes});
    }
  }
  return yields;
}

void Planner::refresh() {
  plans_.refresh();
  rule_.refresh();
  offers_.reset();
  best_case_.reset();
  has_searched_in_vain_ = false;
  needs_review_ = true;
}

bool Planner::note_leaving() {
  outdated_ = unannounced_;
  return !outdated_.empty();
}

void Planner::set_plan(Waiter& waiter, std::optional<Plan> plan) {
  unannounced_.erase(waiter.plan ? waiter.plan->number : 0);
  queue_.set_plan(waiter, std::move(plan));
  if (waiter.plan) {
    unannounced_.insert(waiter.plan->number);
  }
  plans_.refresh();
  rule_.refresh();
  best_case_.reset();
}

const std::vector<Offer>& Planner::offers() const {
  if (!offers_) {
    std::vector<const Grant*> grants;
    grants.reserve(snapshot_.grants.yielding().recallable().size());
    for (const auto& [id, grant] : snapshot_.grants.yielding().recallable()) {
      if (!grant->late()) {
        grants.push_back(grant);
      }
    }
    offers_ = offers_of(grants);
  }
  return *offers_;
}

const Forecast& Planner::best_case_for(const Demand& demand) const {
  if (!best_case_ || best_case_->first != demand.rank.priority) {
    const Request anyone{.priority = demand.rank.priority};
    Forecast& forecast = best_case_.emplace(anyone.priority, plans_.forecast_for(demand)).second;
    for (const Offer& offer : offers()) {
      if (offer.is_open_to(anyone) && offer.keep_bytes < forecast.kept(*offer.grant)) {
        forecast.set_kept(*offer.grant, offer.keep_bytes);
      }
    }
  }
  return best_case_->second;
}

// A grant that is recalled may not grow, so no two growths recall each other. A successor needs no
// plan: it takes over its predecessor's bytes.
bool Planner::can_plan(const Demand& demand) const {
  return demand.min_bytes > 0 && (demand.growing == nullptr || !demand.growing->recall) &&
         snapshot_.has_grant_to_spare(demand) && predecessor_of(snapshot_, demand) == nullptr;
}

// The first of the devices that the queue allows together, if those are enough.
std::vector<Device*> Planner::passing(Addition addition,
                                      const std::vector<Device*>& devices) const {
  addition.devices.clear();
  for (Device* device : devices) {
    addition.devices.push_back(device);
    if (rule_.delayed_by(addition) != nullptr) {
      addition.devices.pop_back();
    } else if (addition.devices.size() == addition.demand.request.gpu_count) {
      return addition.devices;
    }
  }
  return {};
}

std::optional<Plan> Planner::choose(const Demand& demand, bool may_recall) const {
  const auto is_before = [&](const Plans::Entry& one) {
    return one.demand.rank.priority >= demand.rank.priority && one.demand.plan != demand.plan;
  };
  if (!can_plan(demand) ||
      std::cmp_greater_equal(std::ranges::count_if(plans_.all(), is_before), kMostPlans)) {
    return std::nullopt;
  }
  const Bytes bytes = demand.min_bytes;
  const Forecast* best_case =
      has_searched_in_vain_ && demand.plan == nullptr ? &best_case_for(demand) : nullptr;
  const auto could_fit = [&](const Device& device) {
    return best_case == nullptr || (best_case->room(device, demand, bytes) &&
                                    best_case->quota_allows(device, demand, bytes));
  };
  std::vector<Device*> devices;
  for (const auto& device : snapshot_.devices) {
    if (device->open() && device->could_ever_serve(demand.request) && could_fit(*device) &&
        rule_.delayed_by({demand, bytes, {device.get()}}) == nullptr) {
      devices.push_back(device.get());
    }
  }
  if (devices.size() < demand.request.gpu_count) {
    return std::nullopt;
  }
  const Forecast before = plans_.forecast_for(demand);
  if (demand.growing != nullptr && before.changes(*demand.growing)) {
    return std::nullopt;
  }
  std::optional<Selection> set =
      least_set(before, demand, devices, may_recall ? offers() : std::span<const Offer>());
  if (!set) {
    has_searched_in_vain_ = true;
    return std::nullopt;
  }
  Plan plan{.yields = std::move(set->yields)};
  for (const Device* device : passing({demand, bytes}, set->devices)) {
    plan.devices.push_back(device->id);
  }
  return plan.devices.empty() ? std::nullopt : std::optional(std::move(plan));
}

// A waiter that needs only a sample gets a plan too, with no yield, or a later one would count on
// its bytes.
bool Planner::plan(Waiter& waiter, bool may_recall) {
  const Demand demand = snapshot_.demand_of(waiter);
  if (waiter.calls.empty() || waiter.request.dry_run ||
      (waiter.grows && demand.growing == nullptr)) {
    return false;
  }
  std::optional<Plan> plan = choose(demand, may_recall && waiter.waits());
  if (plan) {
    set_plan(waiter, std::move(plan));
    needs_review_ = true;
    return true;
  }
  return false;
}

std::vector<Yield> Planner::would_recall(const Waiter& waiter) const {
  return snapshot_.grants.yielding().recallable().empty()
             ? std::vector<Yield>()
             : choose(snapshot_.demand_of(waiter), true).value_or(Plan{}).yields;
}

// Where no other grants would do, a plan goes on counting on a late holder, and keeps what the rest
// have freed. It gives up after the length of a first hold, or a holder that never yields would
// freeze those bytes as well as its own.
Instant Planner::counted_on_until(const Grant& late) const {
  return Hold{late.recall.value().deadline}.end(snapshot_.limits.hold);
}

// The yields that the plan still needs. Nothing if the plan's own grants are not enough any more.
std::optional<std::vector<Yield>> Planner::still_needed(const Plans::Entry& entry,
                                                        const Forecast& before, Instant now) const {
  const Demand& demand = entry.demand;
  const Waiter& waiter = entry.waiter;
  const Grant* own = demand.growing;
  if ((waiter.grows && (own == nullptr || before.changes(*own))) || !can_plan(demand) ||
      outdated_.contains(demand.plan->number)) {
    return std::nullopt;
  }
  std::vector<Yield> yields;
  std::vector<const Grant*> grants;
  std::map<const Grant*, Bytes> asked;
  for (const Yield& yield : demand.plan->yields) {
    const Grant* grant = snapshot_.grants.find(yield.grant);
    if (grant != nullptr && waiter.asked_to_wait() && !before.changes(*grant) &&
        is_offered(*grant, yield.keep_bytes, waiter.request) &&
        (!grant->late() || now < counted_on_until(*grant))) {
      yields.push_back(yield);
      grants.push_back(grant);
      asked[grant] = yield.keep_bytes;
    }
  }
  // After a restart the plan stands until its client is back, whatever the first samples show.
  if (waiter.calls.empty()) {
    return yields;
  }
  std::vector<Offer> standing = offers_of(grants);
  std::erase_if(standing, [&](const Offer& one) { return one.keep_bytes < asked[one.grant]; });
  const auto is_open = [](const Device* device) { return device->open(); };
  std::optional<Selection> set = least_set(before, demand, entry.devices, standing);
  if (set && std::ranges::all_of(entry.devices, is_open) &&
      !passing(entry.addition(), entry.devices).empty()) {
    return std::move(set->yields);
  }
  return std::nullopt;
}

// Returns whether it replaced a plan. Such a plan goes last among those of its priority, so that
// it robs none of them.
bool Planner::review_priority(std::int32_t priority, Instant now, bool may_recall) {
  Forecast forecast = plans_.present();
  std::vector<Waiter*> to_plan_again;
  std::size_t count = 0;
  for (const auto& [place, waiter] : std::map(queue_.planned())) {
    if (place.priority < priority) {
      break;
    }
    if (place.priority == priority) {
      std::optional<std::vector<Yield>> yields =
          still_needed(plans_.entry_of(*waiter), forecast, now);
      if (!yields || count == kMostPlans) {
        set_plan(*waiter, std::nullopt);
        to_plan_again.push_back(waiter);
        continue;
      }
      if (Plan& plan = waiter->plan.value(); std::exchange(plan.yields, *yields) != *yields) {
        plans_.refresh();
        best_case_.reset();
      }
      if (counts_on_late_holder(snapshot_.grants, *waiter->plan)) {
        to_plan_again.push_back(waiter);
      }
    }
    plans_.carry_out(plans_.entry_of(*waiter), forecast);
    ++count;
  }
  bool replaced = false;
  for (Waiter* waiter : to_plan_again) {
    replaced = plan(*waiter, may_recall) || replaced;
  }
  return replaced;
}

void Planner::review(Instant now, bool may_recall) {
  const auto& planned = queue_.planned();
  for (auto next = needs_review_ ? planned.begin() : planned.end(); next != planned.end();) {
    const std::int32_t priority = next->first.priority;
    while (review_priority(priority, now, may_recall)) {
    }
    next = planned.upper_bound({priority, Arrival{kMaxBytes}});
  }
  needs_review_ = false;
}

bool Planner::update_recalls(GrantTable& grants, Instant now) {
  unannounced_.clear();
  std::map<GrantId, Recall> wanted;
  for (const auto& [place, waiter] : queue_.planned()) {
    const Request& request = waiter->request;
    Use use = use_of(request, request.min_bytes);
    use.grant_id = waiter->grows ? format_grant_id(*waiter->grows) : "";
    for (const auto& [id, keep_bytes] : waiter->plan.value().yields) {
      const Offer offer{grants.find(id), keep_bytes};
      wanted[id] = {keep_bytes, now + offer.grant->request.grace(), waiter->arrival, use,
                    offer.is_preempted_by(request)};
    }
  }
  bool matters = false;
  for (const auto& [id, grant] : std::map(grants.yielding().recalled())) {
    // A late holder stays recalled for as long as its waiter waits, so that it is not tried again.
    const Recall& recall = grant->recall.value();
    const Waiter* waiter = queue_.find(recall.waiter_arrival);
    if (!wanted.contains(id) && !grant->must_end() &&
        !(grant->late() && waiter != nullptr &&
          is_offered(*grant, recall.keep_bytes, waiter->request))) {
      grants.end_recall(id);
      matters = true;
    }
  }
  for (auto& [id, recall] : wanted) {
    const Grant& grant = *grants.find(id);
    matters = matters || !grant.recall || grant.recall->keep_bytes != recall.keep_bytes;
    grants.recall(id, std::move(recall));
  }
  return matters;
}

Instant Planner::next_deadline(Instant now) const {
  Instant next = kNever;
  for (const auto& [id, grant] : snapshot_.grants.yielding().recalled()) {
    if (grant->late()) {
      const Instant end = counted_on_until(*grant);
      next = end > now ? std::min(next, end) : next;
    }
  }
  return next;
}

}  // namespace gpuadmit::core
