#include "client/cli/calibrate/sole_use.h"

#include <algorithm>

#include "client/cli/phrases.h"
#include "client/cli/waiting.h"
#include "core/base/check.h"
#include "os/sleep.h"

namespace gpuadmit::cli {
namespace {

using Clock = std::chrono::steady_clock;

constexpr Duration kPollInterval{200};
constexpr Duration kSampleLimit = std::chrono::seconds(30);

Error disturbed_by(const std::string& others) {
  return failure(ErrorCode::kFailedPrecondition, others, " used the GPU meanwhile");
}

AcquireRequest request_for_all(const v1::GpuBackendDeviceStartupRecord& record,
                               const Arguments& arguments) {
  AcquireRequest request = arguments.request;
  const v1::DeviceResourceProfile& profile = record.resource_profile();
  // The host always has some of a unified device, as Windows has of a GPU under WSL2.
  const bool is_shared = profile.terms().unified() || record.facts().integrated() ||
                         record.memory_ownership().count_unattributed();
  request.bytes = profile.grantable_bytes() / (is_shared ? 2 : 1);
  request.max_bytes = profile.grantable_bytes();
  request.devices = {record.uuid()};
  request.label = "calibrate";
  request.wait = kForever;
  return request;
}

}  // namespace

Result<v1::DeviceStatus> SoleUse::sample() {
  for (const auto deadline = Clock::now() + kSampleLimit;; os::sleep_for(kPollInterval)) {
    GPUADMIT_ASSIGN(const v1::GetStatusResponse status, console_.fresh_status());
    const auto device =
        std::ranges::find(status.devices(), record_.uuid(), &v1::DeviceStatus::uuid);
    if (device == status.devices().end() ||
        std::ranges::count(device->uses(), grant_.id(), &v1::Use::grant_id) == 0) {
      return failure(ErrorCode::kFailedPrecondition, "its grant ", grant_.id(),
                     " has ended; see `gpuadmit events`");
    }
    if (device->fresh()) {
      return *device;
    }
    if (Clock::now() >= deadline) {
      return failure(ErrorCode::kFailedPrecondition,
                     "the daemon gives no new sample: ", state_of(*device));
    }
  }
}

// A use of no known size does not count: a driver that hides sizes may also hide which process is
// ours. If it is a stranger's, the repeats will disagree.
std::string SoleUse::others_in(const v1::DeviceStatus& device) const {
  std::vector<std::string> names;
  for (const v1::Use& use : device.uses()) {
    if ((grant_.id().empty() || use.grant_id() != grant_.id()) && use.kind() != v1::Use::OVERRUN &&
        use.bytes() > 0) {
      names.push_back(holder_of(use));
    }
  }
  return join(names, ", ");
}

Status SoleUse::take_the_rest(const v1::DeviceStatus& device) {
  const Bytes rest = device.available_bytes() + device.blocked_bytes();
  v1::ResizeRequest request;
  request.set_grant_id(grant_.id());
  request.set_bytes(grant_.bytes() + rest);
  GPUADMIT_ASSIGN(const v1::ResizeResponse resized, console_.daemon.call(request));
  grant_ = resized.has_grant() ? resized.grant() : grant_;
  return Done{};
}

Result<v1::AcquireResponse> SoleUse::take(const Arguments& arguments) {
  const auto deadline = Clock::now() + arguments.wait.value_or(kForever);
  GPUADMIT_ASSIGN(const v1::GetStatusResponse status, console_.fresh_status());
  std::string shown;
  const auto tell_of = [&](const std::string& others) {
    if (!others.empty() && std::exchange(shown, others) != others) {
      say("waiting for " + others);
    }
  };
  for (const v1::DeviceStatus& device : status.devices()) {
    tell_of(device.uuid() == record_.uuid() ? others_in(device) : "");
  }
  GPUADMIT_ASSIGN(
      v1::AcquireResponse response,
      acquire_with_progress(console_, arguments, request_for_all(record_, arguments), {}));
  if (response.has_refusal()) {
    return response;
  }
  grant_ = response.grant();
  for (;; os::sleep_for(kPollInterval)) {
    GPUADMIT_ASSIGN(const v1::DeviceStatus device, sample());
    const std::string others = others_in(device);
    if (others.empty()) {
      GPUADMIT_TRY(take_the_rest(device));
      break;
    }
    if (Clock::now() >= deadline) {
      v1::Refusal& refusal = *response.mutable_refusal();
      refusal.set_reason(v1::Refusal::WAIT_ELAPSED);
      refusal.set_waiting_can_help(true);
      refusal.set_message("the GPU is still used by " + others);
      return response;
    }
    tell_of(others);
  }
  v1::ListEventsRequest newest;
  newest.set_last(1);
  GPUADMIT_ASSIGN(const v1::ListEventsResponse list, console_.list(newest));
  last_event_ = list.events().empty() ? 0 : list.events(0).sequence();
  return response;
}

Result<v1::DeviceStatus> SoleUse::look() {
  GPUADMIT_ASSIGN(const v1::DeviceStatus device, sample());
  if (const std::string others = others_in(device); !others.empty()) {
    return disturbed_by(others);
  }
  return device;
}

Status SoleUse::check_history() {
  v1::ListEventsRequest request;
  request.set_device(record_.uuid());
  request.set_after_sequence(last_event_);
  GPUADMIT_ASSIGN(const v1::ListEventsResponse list, console_.list(request));
  for (const v1::Event& event : list.events()) {
    if (const v1::Use& use = event.subject();
        event.kind() == v1::Event::USE && use.kind() != v1::Use::OVERRUN && use.bytes() > 0) {
      return disturbed_by(holder_of(use));
    }
  }
  return Done{};
}

}  // namespace gpuadmit::cli
