#include "client/kubernetes/slices.h"

#include <google/protobuf/util/message_differencer.h>

#include <algorithm>
#include <set>

#include "client/kubernetes/log.h"

namespace gpuadmit::kubernetes {
namespace {

const char* const kWithdrawn = "gpuadmit/withdrawn";
// How often it tries whether the feature gate has been turned on.
constexpr Duration kSharingRetry = std::chrono::minutes(1);

std::string path_of(const std::string& name) {
  return cat(kResourceApi, "/resourceslices", name.empty() ? "" : "/", name);
}

std::string why_withdrawn(const Slice& slice) {
  const auto& notes = slice.metadata().annotations();
  return notes.contains(kWithdrawn) ? notes.at(kWithdrawn) : "";
}

// The API server writes 1024Mi as 1Gi.
Slice::Spec comparable(Slice::Spec spec, bool with_sharing) {
  const auto plain = [](const std::string& text) { return cat(parse_quantity(text).value_or(0)); };
  spec.mutable_pool()->clear_generation();
  for (Slice::Device& device : *spec.mutable_devices()) {
    device.set_allow_multiple_allocations(with_sharing && device.allow_multiple_allocations());
    for (auto& [name, capacity] : *device.mutable_capacity()) {
      capacity.set_value(plain(capacity.value()));
      capacity.mutable_request_policy()->set_usual(plain(capacity.request_policy().usual()));
      if (!with_sharing) {
        capacity.clear_request_policy();
      }
    }
  }
  return spec;
}

bool same(const Slice& one, const Slice& other, bool with_sharing) {
  return why_withdrawn(one) == why_withdrawn(other) &&
         google::protobuf::util::MessageDifferencer::Equals(comparable(one.spec(), with_sharing),
                                                            comparable(other.spec(), with_sharing));
}

}  // namespace

Slices::Slices(const ApiServer& api, std::string node) : api_(api), node_(std::move(node)) {
  watch_ = api_.watch(selection(), [this](const Event& event) {
    const std::scoped_lock lock(mutex_);
    events_.push_back(event);
  });
}

std::string Slices::selection() const {
  return cat(path_of(""), "?fieldSelector=spec.nodeName%3D", node_, ",spec.driver%3D", kDriver);
}

Slice Slices::slice_of(const Offer& offer) const {
  Slice slice;
  slice.set_api_version("resource.k8s.io/v1");
  slice.set_kind("ResourceSlice");
  Slice::Spec& spec = *slice.mutable_spec();
  spec.set_driver(kDriver);
  spec.set_node_name(node_);
  spec.mutable_pool()->set_name(pool_name(node_, offer.device));
  spec.mutable_pool()->set_resource_slice_count(1);
  slice.mutable_metadata()->set_name(cat(kDriver, "-", spec.pool().name()));
  std::ranges::replace(*slice.mutable_metadata()->mutable_name(), '/', '-');
  if (offer.published) {
    *spec.add_devices() = *offer.published;
  } else {
    (*slice.mutable_metadata()->mutable_annotations())[kWithdrawn] = printable(offer.why_withdrawn);
  }
  return slice;
}

// Our own writes come back as events too.
bool Slices::is_news(const Event& event) const {
  const Metadata& seen = event.object().metadata();
  const auto known = live_.find(seen.name());
  if (event.type() == "DELETED") {
    return known != live_.end();
  }
  return known == live_.end() ||
         known->second.metadata().resource_version() != seen.resource_version();
}

Status Slices::read_if_stale() {
  {
    const std::scoped_lock lock(mutex_);
    is_stale_ = is_stale_ ||
                std::ranges::any_of(events_, [&](const Event& event) { return is_news(event); });
    events_.clear();
  }
  if (!is_stale_) {
    return Done{};
  }
  const Result<SliceList> list = from_json<SliceList>(api_.call("GET", selection()));
  if (!list && list.error().code == ErrorCode::kNotFound) {
    return invalid("the API server has no resource.k8s.io/v1, which came with Kubernetes 1.34");
  }
  GPUADMIT_TRY(list);
  live_.clear();
  matched_.reset();
  for (const Slice& slice : list->items()) {
    live_[slice.metadata().name()] = slice;
  }
  is_stale_ = false;
  return Done{};
}

Status Slices::write(Slice slice, Clock::time_point now) {
  Metadata& metadata = *slice.mutable_metadata();
  const auto old = live_.find(metadata.name());
  const bool is_new = old == live_.end();
  if (is_new) {
    // So the slice goes when its node does.
    GPUADMIT_ASSIGN(const Object node,
                    from_json<Object>(api_.call("GET", "/api/v1/nodes/" + node_)));
    Metadata::Owner& owner = *metadata.add_owner_references();
    owner.set_api_version("v1");
    owner.set_kind("Node");
    owner.set_name(node_);
    owner.set_uid(node.metadata().uid());
  } else {
    metadata.set_resource_version(old->second.metadata().resource_version());
    *metadata.mutable_owner_references() = old->second.metadata().owner_references();
  }
  slice.mutable_spec()->mutable_pool()->set_generation(
      is_new ? 1 : old->second.spec().pool().generation() + 1);
  const std::string path = path_of(is_new ? "" : metadata.name());
  GPUADMIT_ASSIGN(live_[metadata.name()],
                  from_json<Slice>(api_.call(is_new ? "POST" : "PUT", path, to_json(slice))));

  if (slice.spec().devices().empty()) {
    say("withdrew ", slice.spec().pool().name(), ": ", why_withdrawn(slice));
    return Done{};
  }
  say("published ", slice.spec().pool().name(), " with ",
      slice.spec().devices(0).capacity().at("memory").value());
  sharing_dropped_at_.reset();
  if (!same(slice, live_[metadata.name()], true)) {
    sharing_dropped_at_ = now;
    say("error: the API server has dropped the fields by which pods share a GPU; ", kTurnOnSharing);
  }
  return Done{};
}

// One slice that cannot be written holds up no other, which may have to shrink.
Status Slices::publish(const std::vector<Offer>& offers, Clock::time_point now) {
  GPUADMIT_TRY(read_if_stale());
  if (offers == matched_) {
    return Done{};
  }
  const bool with_sharing = !sharing_dropped_at_ || now - *sharing_dropped_at_ >= kSharingRetry;
  Status outcome = Done{};
  std::set<std::string> wanted;
  for (const Offer& offer : offers) {
    const Slice slice = slice_of(offer);
    const auto old = live_.find(*wanted.insert(slice.metadata().name()).first);
    if (old == live_.end() || !same(slice, old->second, with_sharing)) {
      const Status written = write(slice, now);
      outcome = outcome ? written : outcome;
    }
  }
  is_stale_ = !outcome;
  matched_ = sharing_dropped_at_ ? std::nullopt : std::optional(offers);
  for (const auto& [name, slice] : live_) {
    if (!wanted.contains(name)) {
      is_stale_ = true;
      GPUADMIT_TRY(api_.call("DELETE", path_of(name)));
      say("removed ", slice.spec().pool().name(), ", which the daemon does not have");
    }
  }
  return outcome;
}

Status Slices::withdraw_all(const std::string& why, Clock::time_point now) {
  GPUADMIT_TRY(read_if_stale());
  std::vector<Offer> offers;
  for (const auto& [name, slice] : live_) {
    const std::string& pool = slice.spec().pool().name();
    offers.push_back({pool.substr(pool.rfind('/') + 1), nullptr, why});
  }
  return publish(offers, now);
}

}  // namespace gpuadmit::kubernetes
