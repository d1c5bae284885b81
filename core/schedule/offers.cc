#include "core/schedule/offers.h"

namespace gpuadmit::core {
namespace {

// An offer with all that orders it, so that sorting follows no pointer.
struct RankedOffer {
  unsigned kind = 0;
  std::int32_t priority = 0;
  double worth = 0;
  GrantId seniority{};
  Offer offer;

  explicit RankedOffer(Offer of) : offer(of) {
    const Grant& grant = *of.grant;
    const bool is_asked = grant.recall && grant.recall->keep_bytes <= of.keep_bytes;
    for (const bool is_worse : {grant.late(), !is_asked, of.keep_bytes == 0, !grant.idle}) {
      kind = 2 * kind + (is_worse ? 1 : 0);
    }
    priority = grant.request.priority;
    worth = grant.idle ? grant.idle->worth : 0;
    seniority = grant.seniority();
  }
  friend bool operator<(const RankedOffer& a, const RankedOffer& b) {
    return std::tie(a.kind, a.priority, a.worth, b.seniority) <
           std::tie(b.kind, b.priority, b.worth, a.seniority);
  }
};

// A forecast, and the room that it leaves the demand on each of its devices.
class Search {
 public:
  Search(Forecast forecast, const Demand& demand, const std::vector<Device*>& devices)
      : forecast_(std::move(forecast)),
        demand_(demand),
        has_quota_(forecast_.has_quota(demand.request.owner.uid)) {
    for (Device* device : devices) {
      rooms_.emplace_back(room_on(*device), device);
    }
  }

  [[nodiscard]] const Forecast& forecast() const { return forecast_; }
  [[nodiscard]] bool fits() const {
    const auto has_room = [](const auto& one) { return one.first.has_value(); };
    return std::ranges::count_if(rooms_, has_room) >= demand_.request.gpu_count;
  }
  // A grant of the demand's own user can make room in the quota, wherever it is.
  [[nodiscard]] bool bears_on(const Grant& grant, const Device& device) const {
    return (has_quota_ && grant.request.owner.uid == demand_.request.owner.uid) ||
           std::ranges::count(grant.devices, device.id, &GrantDevice::device) > 0;
  }
  [[nodiscard]] bool could_help(const Grant& grant) const {
    return std::ranges::any_of(rooms_,
                               [&](const auto& one) { return bears_on(grant, *one.second); });
  }
  void set_kept(const Grant& grant, Bytes bytes) {
    forecast_.set_kept(grant, bytes);
    for (auto& [room, device] : rooms_) {
      room = bears_on(grant, *device) ? room_on(*device) : room;
    }
  }
  [[nodiscard]] std::vector<Device*> fitting() {
    std::erase_if(rooms_, [](const auto& one) { return !one.first; });
    std::ranges::stable_sort(rooms_, {}, [&](const auto& one) {
      return demand_.request.pack ? *one.first : kMaxBytes - *one.first;
    });
    std::vector<Device*> devices;
    devices.reserve(rooms_.size());
    for (const auto& [room, device] : rooms_) {
      devices.push_back(device);
    }
    return devices;
  }

 private:
  [[nodiscard]] std::optional<Bytes> room_on(const Device& device) const {
    return forecast_.quota_allows(device, demand_, demand_.min_bytes)
               ? forecast_.room(device, demand_, demand_.min_bytes)
               : std::nullopt;
  }

  Forecast forecast_;
  const Demand& demand_;
  bool has_quota_;
  std::vector<std::pair<std::optional<Bytes>, Device*>> rooms_;
};

// To recall the grant of a `run` around the waiter would stop the waiter too.
bool would_harm(const Grant& grant, const Demand& demand) {
  return &grant == demand.growing || (grant.request.encloses_command && demand.owns(grant));
}

}  // namespace

// A grant that must end anyway is open to all, so that nobody else is stopped in its place.
bool Offer::is_open_to(const Request& request) const {
  if (grant->must_end()) {
    return keep_bytes == 0;
  }
  const std::int32_t own = grant->request.priority;
  const bool outranks =
      own < request.priority || (own == request.priority && !request.spares_equals);
  return is_preempted_by(request) ||
         (grant->idle && outranks && (keep_bytes > 0 || grant->idle->can_stop));
}

std::vector<Offer> offers_of(const std::vector<const Grant*>& grants) {
  std::vector<RankedOffer> ranked;
  ranked.reserve(grants.size());
  for (const Grant* grant : grants) {
    const std::optional<Idle>& idle = grant->idle;
    if (idle && idle->keep_bytes > 0 && idle->keep_bytes < grant->bytes) {
      ranked.emplace_back(Offer{grant, idle->keep_bytes});
    }
    if (grant->request.preemptible || grant->must_end() || (idle && idle->can_stop)) {
      ranked.emplace_back(Offer{grant, 0});
    }
  }
  std::sort(ranked.begin(), ranked.end());
  std::vector<Offer> offers(ranked.size());
  std::ranges::transform(ranked, offers.begin(), &RankedOffer::offer);
  return offers;
}

std::optional<Selection> least_set(const Forecast& forecast, const Demand& demand,
                                   const std::vector<Device*>& devices,
                                   std::span<const Offer> offers) {
  Search search(forecast, demand, devices);
  std::vector<std::pair<Offer, Bytes>> taken;  // each with what its grant kept before
  for (const Offer& offer : offers) {
    if (search.fits()) {
      break;
    }
    const Grant& grant = *offer.grant;
    if (offer.is_open_to(demand.request) && !would_harm(grant, demand) &&
        !forecast.changes(grant) && search.could_help(grant)) {
      taken.emplace_back(offer, search.forecast().kept(grant));
      search.set_kept(grant, offer.keep_bytes);
    }
  }
  if (!search.fits()) {
    return std::nullopt;
  }
  Selection selection;
  std::ranges::reverse(taken);
  for (const auto& [offer, before] : taken) {
    // A grant that must end has no use for its offer to shrink.
    if (search.forecast().kept(*offer.grant) != offer.keep_bytes) {
      continue;
    }
    search.set_kept(*offer.grant, before);
    if (!search.fits()) {
      search.set_kept(*offer.grant, offer.keep_bytes);
      selection.yields.push_back({offer.grant->id, offer.keep_bytes});
    }
  }
  std::ranges::sort(selection.yields, {}, &Yield::grant);
  selection.devices = search.fitting();
  return selection;
}

}  // namespace gpuadmit::core
