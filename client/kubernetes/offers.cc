#include "client/kubernetes/offers.h"

#include <algorithm>

#include "core/grants/limits.h"

namespace gpuadmit::kubernetes {
namespace {

constexpr std::size_t kLongestAttribute = 64;
constexpr std::size_t kLongestNodePart = 200;  // with a UUID, a name stays within 253
// A request policy needs room for its least request and one step.
constexpr Bytes kLeastPublished = 2 * kMiB;

std::uint64_t grants_for_claims(const v1::DeviceStatus& gpu) {
  return gpu.pod_grants() + std::min(gpu.free_attempts(), gpu.free_streams());
}

// Empty where there is something to publish. A GPU of size 0 would fit a claim that names no size.
std::string why_withdrawn(const v1::GetStatusResponse& status, const v1::DeviceStatus& gpu) {
  if (!status.caller_is_admin()) {
    return "the plugin is no admin of the daemon; it must run as root, with hostPID";
  }
  if (gpu.health() != v1::DeviceStatus::HEALTHY || !gpu.cause().empty()) {
    return cat(lowercase(v1::DeviceStatus::Health_Name(gpu.health())), ": ", gpu.cause());
  }
  if (!gpu.users().empty() && std::ranges::count(gpu.users(), core::kPodsUser) == 0) {
    return cat("the daemon's config keeps it for other users than ", quote(core::kPodsUser));
  }
  if (!status.store_problem().empty()) {
    return cat("the daemon cannot store grants: ", status.store_problem());
  }
  const bool is_full = bytes_for_claims(gpu) < kLeastPublished || grants_for_claims(gpu) == 0;
  return is_full ? "the host's own jobs and waiters leave nothing; see gpuadmit status" : "";
}

Slice::Device device_of(const GpuRecord& record, Bytes bytes, std::uint64_t grants) {
  Slice::Device device;
  device.set_name(device_name(record.uuid()));
  device.set_allow_multiple_allocations(true);
  auto& attributes = *device.mutable_attributes();
  attributes["uuid"].set_text(record.uuid());
  attributes["ordinal"].set_number(record.device_ordinal());
  attributes["mig"].set_flag(record.facts().has_mig_instance());
  if (record.has_model_name()) {
    attributes["model"].set_text(record.model_name().substr(0, kLongestAttribute));
  }
  if (record.facts().has_compute_capability()) {
    attributes["computeCapability"].set_version(record.facts().compute_capability() + ".0");
  }

  Slice::Capacity& memory = (*device.mutable_capacity())["memory"];
  memory.set_value(cat(bytes / kMiB, "Mi"));
  memory.mutable_request_policy()->set_usual(memory.value());
  memory.mutable_request_policy()->mutable_valid_range()->set_min("1Mi");
  memory.mutable_request_policy()->mutable_valid_range()->set_step("1Mi");
  Slice::Capacity& attempts = (*device.mutable_capacity())["grants"];
  attempts.set_value(cat(grants));
  attempts.mutable_request_policy()->set_usual("1");
  attempts.mutable_request_policy()->add_valid_values("1");
  return device;
}

}  // namespace

std::string pool_name(const std::string& node, const std::string& device) {
  const std::string part = node.substr(0, kLongestNodePart);
  return cat(part.substr(0, part.find_last_not_of(".-") + 1), "/", device);
}

std::string summary_of(const v1::GetStatusResponse& status) {
  std::string summary = cat(status.backend_health_generation());
  for (const v1::DeviceStatus& gpu : status.devices()) {
    summary +=
        cat(" ", gpu.uuid(), ",", gpu.grantable_bytes(), ",", gpu.device_health_generation(), ",",
            static_cast<int>(gpu.health()), ",", gpu.pod_grants(), ",", gpu.pod_bytes());
  }
  return summary;
}

Bytes bytes_for_claims(const v1::DeviceStatus& gpu) {
  const Bytes fixed = gpu.driver_fixed_bytes();
  const Bytes held =
      gpu.granted_bytes() + gpu.context_bytes() + (gpu.granted_bytes() > 0 ? fixed : 0);
  const Bytes others = saturating_sub(held, gpu.pod_bytes()) + gpu.overrun_bytes() +
                       gpu.orphan_bytes() + gpu.foreign_bytes();
  Bytes bytes =
      gpu.grantable_bytes() == 0 ? 0 : saturating_sub(gpu.grantable_bytes() + fixed, others);
  if (gpu.limited_by_free() || gpu.blocked_bytes() > 0) {
    const Bytes newcomer = gpu.available_bytes() == 0 ? 0 : gpu.available_bytes() + fixed;
    bytes = std::min(bytes, gpu.pod_bytes() + newcomer);
  }
  return bytes / kMiB * kMiB;
}

void Offers::Level::follow(std::uint64_t wanted, Clock::time_point now, Duration delay) {
  least = rising_since ? std::min(least, wanted) : wanted;
  rising_since = rising_since.value_or(now);
  if (wanted <= value || now - *rising_since >= delay) {
    value = least;
    rising_since.reset();
  }
}

std::vector<Offer> Offers::update(const v1::GetStatusResponse& status,
                                  const std::vector<GpuRecord>& records, Clock::time_point now) {
  std::vector<Offer> offers;
  for (const v1::DeviceStatus& device : status.devices()) {
    // A GPU without a UUID cannot be handed to a container, nor can all of one in MIG mode.
    const auto record = std::ranges::find(records, device.uuid(), &GpuRecord::uuid);
    if (record == records.end() || record->facts().mig_mode()) {
      continue;
    }
    Gpu& gpu = gpus_[device.uuid()];
    const std::string why = why_withdrawn(status, device);
    // Bytes are held back until the next sample, which a claim can wait for.
    if (!why.empty() || device.held_back_bytes() == 0 || gpu.bytes.value == kMaxBytes) {
      gpu.bytes.follow(why.empty() ? bytes_for_claims(device) : 0, now, rise_delay_);
    }
    gpu.grants.follow(why.empty() ? grants_for_claims(device) : 0, now, rise_delay_);
    gpu.why_withdrawn = why.empty() ? gpu.why_withdrawn : why;
    Offer& offer = offers.emplace_back(Offer{device_name(device.uuid())});
    if (gpu.bytes.value == 0 || gpu.grants.value == 0) {
      offer.why_withdrawn = gpu.why_withdrawn;
    } else {
      const std::array figures = {gpu.bytes.value, gpu.grants.value,
                                  record->backend_health_generation(),
                                  record->device_health_generation()};
      if (std::exchange(gpu.made_of, figures) != figures) {
        gpu.device = std::make_shared<Slice::Device>(device_of(*record, figures[0], figures[1]));
      }
      offer.published = gpu.device;
    }
  }
  return offers;
}

}  // namespace gpuadmit::kubernetes
