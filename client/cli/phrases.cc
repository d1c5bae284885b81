#include "client/cli/phrases.h"

#include <algorithm>
#include <array>
#include <ctime>
#include <map>

#include "core/base/text.h"
#include "proto/convert.h"

namespace gpuadmit::cli {

std::string ordinals_of(const v1::Grant& grant) {
  std::vector<std::string> ordinals;
  for (const v1::GrantDevice& device : grant.devices()) {
    ordinals.push_back(cat(device.device_ordinal()));
  }
  return join(ordinals, ",");
}

std::string state_of(const v1::DeviceStatus& device) {
  return cat("GPU ", device.device_ordinal(), " is ",
             v1::DeviceStatus::Health_Name(device.health()), ", generation ",
             device.device_health_generation(), device.cause().empty() ? "" : ": ",
             printable(device.cause()));
}

const v1::DeviceStatus* parent_of(const v1::GetStatusResponse& status,
                                  const v1::DeviceStatus& device) {
  const auto found =
      std::ranges::find(status.devices(), device.mig_parent(), &v1::DeviceStatus::uuid);
  return found == status.devices().end() ? nullptr : &*found;
}

std::string size_of(const v1::Waiter& waiter) {
  return cat(waiter.grant_id().empty() ? "" : waiter.grant_id() + " to ",
             waiter.gpu_count() > 1 ? cat(waiter.gpu_count(), " x ") : "",
             format_size(waiter.bytes()), waiter.max_bytes() > waiter.bytes() ? ".." : "",
             waiter.max_bytes() > waiter.bytes() && waiter.max_bytes() < core::kMaxDeviceBytes
                 ? format_size(waiter.max_bytes())
                 : "");
}

std::string place_of(const v1::Waiter& waiter, const v1::GetStatusResponse& status) {
  std::vector<std::string> ordinals;
  for (const v1::DeviceStatus& device : status.devices()) {
    if (std::ranges::count(waiter.device_uuids(), device.uuid()) > 0) {
      ordinals.push_back(cat(device.device_ordinal()));
    }
  }
  return ordinals.empty() || std::ssize(ordinals) == status.devices_size()
             ? ""
             : " on GPU " + join(ordinals, ",");
}

std::string state_of(const v1::Waiter& waiter) {
  if (waiter.state() == v1::Waiter::HOLDING && waiter.has_steps_aside_in_ms()) {
    return cat("holding ", whole_seconds(waiter.steps_aside_in_ms()), " more");
  }
  // A daemon of the first release sends no state, and all its waiters hold.
  const auto state =
      waiter.state() == v1::Waiter::STATE_UNSPECIFIED ? v1::Waiter::HOLDING : waiter.state();
  std::string words = lowercase(v1::Waiter::State_Name(state));
  std::ranges::replace(words, '_', ' ');
  return words;
}

std::string obstacle_of(const v1::Waiter& waiter, const v1::GetStatusResponse& status) {
  if (waiter.state() == v1::Waiter::WAITING_FOR_ITSELF) {
    return "its own holder has the memory";
  }
  if (waiter.state() == v1::Waiter::RECALLING) {
    return "memory is being recalled for it";
  }
  for (const v1::UserStatus& user : status.users()) {
    const Bytes with_it =
        user.granted_bytes() + user.ungranted_bytes() + waiter.bytes() * waiter.gpu_count();
    if (waiter.state() == v1::Waiter::NOT_HOLDING && user.user() == waiter.user() &&
        user.has_quota_bytes() && with_it > user.quota_bytes()) {
      return cat("the quota of ", user.user(), " is ", format_size(user.quota_bytes()), ", with ",
                 format_size(user.granted_bytes()), " granted",
                 user.ungranted_bytes() > 0
                     ? cat(" and ", format_size(user.ungranted_bytes()), " without a grant")
                     : "");
    }
  }
  std::vector<Bytes> available;
  bool is_exclusive = true;
  for (const v1::DeviceStatus& device : status.devices()) {
    const auto& named = waiter.device_uuids();
    if (device.cause().empty() && (!device.has_open_to_caller() || device.open_to_caller()) &&
        (waiter.gpu_count() == 1 || !device.has_mig_parent()) &&
        (named.empty() || std::find(named.begin(), named.end(), device.uuid()) != named.end())) {
      available.push_back(device.available_bytes() + device.blocked_bytes());
      is_exclusive = is_exclusive && device.exclusive() && device.free_attempts() == 0;
    }
  }
  if (available.size() < waiter.gpu_count()) {
    return "too few GPUs are granting";
  }
  if (is_exclusive) {
    return "the one context of exclusive-process mode is taken";
  }
  std::ranges::sort(available, std::greater<>());
  if (const Bytes room = available[waiter.gpu_count() - 1]; room < waiter.bytes()) {
    return cat(format_size(room), " is available");
  }
  return waiter.position() > 1 ? "it fits, but is not next"
                               : "it lacks an attempt, a stream or quota";
}

std::string holder_of(const v1::Use& use) {
  return cat(use.grant_id().empty() ? "" : cat("grant ", use.grant_id(), " of "),
             describe(from_api(use)));
}

std::string recalled_for(const v1::Grant& grant) {
  return cat("grant ", grant.id(), " is recalled for ",
             describe(from_api(grant.recall().waiter())));
}

std::string demand_of(const v1::Recall& recall) {
  return cat(recall.late() ? "LATE to " : "to ",
             recall.keep_bytes() == 0 ? "stop" : "shrink to " + format_size(recall.keep_bytes()),
             recall.deadline_in_ms() < 1000 ? "" : " in " + whole_seconds(recall.deadline_in_ms()),
             ", for ", describe(from_api(recall.waiter())));
}

std::vector<std::string> recalls_of(const v1::ListGrantsResponse& list) {
  std::vector<std::string> lines;
  for (const bool late : {true, false}) {
    for (const v1::Grant& grant : list.grants()) {
      if (grant.has_recall() && grant.recall().late() == late) {
        lines.push_back(cat(grant.id(), "  ", holder_of(grant), "\n", demand_of(grant.recall())));
      }
    }
  }
  return lines;
}

std::string yielding_of(const v1::Grant& grant) {
  if (grant.has_recall()) {
    return grant.recall().late() ? "late" : "recalled";
  }
  if (grant.has_lingers_for_ms()) {
    return "lingers:" + whole_seconds(grant.lingers_for_ms());
  }
  return grant.has_idle() ? "idle" : grant.preemptible() ? "preemptible" : "";
}

std::string idleness_warning(const v1::Grant& grant) {
  return grant.has_yield_when_idle_ms() && !grant.has_idle_for_ms()
             ? cat("gpuadmit: the driver cannot tell now who uses GPU ", ordinals_of(grant),
                   ", as under MIG or MPS, and --yield-when-idle does nothing until it can")
             : "";
}

Error with_flag(Error error) {
  // An empty flag is for a value that has none, and whose error quotes it.
  static const std::map<std::string, std::string> flags = {
      {"auto_size", "--mem auto"},
      {"cgroup", "--cgroup"},
      {"clear_fault", "--clear-fault"},
      {"device", ""},
      {"devices", "--device"},
      {"gate_timeout_ms", "--gate-timeout"},
      {"grace_ms", "--grace"},
      {"grant_id", ""},
      {"keep_bytes", "--keep"},
      {"label", "--label"},
      {"linger_ms", "--linger"},
      {"max_bytes", "--mem"},
      {"max_time_ms", "--max-time"},
      {"pid", "--pid"},
      {"pods", "--pod"},
      {"processes", "--processes"},
      {"request_id", "--request-id"},
      {"share_ppm", "--mem"},
      {"ttl_ms", "--ttl"},
      {"waiter_id", ""},
      {"yield_when_idle_ms", "--yield-when-idle"}};
  if (const auto found = flags.find(error.message.substr(0, error.message.find(": ")));
      found != flags.end()) {
    const auto& [field, flag] = *found;
    error.message.replace(0, field.size() + 2, flag.empty() ? "" : flag + ": ");
  }
  return error;
}

std::uint64_t unix_ms_now() {
  const auto since_epoch = std::chrono::system_clock::now().time_since_epoch();
  return static_cast<std::uint64_t>(std::chrono::floor<Duration>(since_epoch).count());
}

std::uint64_t unix_ms_before_now(Duration span) {
  return saturating_sub(unix_ms_now(), static_cast<std::uint64_t>(span.count()));
}

std::string local_time(std::uint64_t unix_ms) {
  const auto seconds = static_cast<std::time_t>(unix_ms / 1000);
  std::tm local{};
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%F %T", localtime_r(&seconds, &local));
  return text.data();
}

std::string whole_seconds(std::uint64_t ms) { return format_duration(Duration(ms / 1000 * 1000)); }

}  // namespace gpuadmit::cli
