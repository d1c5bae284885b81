// How the commands word what the API reports.
#pragma once

#include <string>
#include <vector>

#include "core/base/cgroups.h"
#include "core/device/device_status.h"
#include "gpuadmit/v1/devices.pb.h"

namespace gpuadmit::cli {

// "0,1"
std::string ordinals_of(const v1::Grant& grant);
// "GPU 0 is DRAINING, generation 2: drained by an admin"
std::string state_of(const v1::DeviceStatus& device);
// Null unless the device is a MIG instance.
const v1::DeviceStatus* parent_of(const v1::GetStatusResponse& status,
                                  const v1::DeviceStatus& device);
// "20.0 GiB", "10.0 GiB..20.0 GiB", "2 x 20.0 GiB", or for growth "3-17 to 20.0 GiB"
std::string size_of(const v1::Waiter& waiter);
// " on GPU 1,3", or empty if it may use every device.
std::string place_of(const v1::Waiter& waiter, const v1::GetStatusResponse& status);
// "holding 29m50s more" or "stepped aside"
std::string state_of(const v1::Waiter& waiter);
// "12.0 GiB is available" or "too few GPUs are granting"
std::string obstacle_of(const v1::Waiter& waiter, const v1::GetStatusResponse& status);
// "grant 3-17 of llama-70b (alice, pid 4121)"
std::string holder_of(const v1::Use& use);
// "grant 3-17 is recalled for llama-70b (alice, pid 4121)"
std::string recalled_for(const v1::Grant& grant);
// "to stop in 25s, for llama-70b (alice, pid 4121)" or "LATE to shrink to 1.0 GiB, for ..."
std::string demand_of(const v1::Recall& recall);
// The daemon's error, with the flag in place of the field of the API that it names.
Error with_flag(Error error);
// "late", "recalled", "lingers:25s", "idle" or "preemptible": the first that applies, if any does.
std::string yielding_of(const v1::Grant& grant);
// A line of warning if it is to yield when idle and the driver cannot tell, or else nothing.
std::string idleness_warning(const v1::Grant& grant);
// Two lines for each grant that is recalled, the late ones first: its holder, and what it must do.
std::vector<std::string> recalls_of(const v1::ListGrantsResponse& list);
std::uint64_t unix_ms_now();
std::uint64_t unix_ms_before_now(Duration span);
// "2026-01-31 14:00:00"
std::string local_time(std::uint64_t unix_ms);
// "1m30s"
std::string whole_seconds(std::uint64_t ms);

// Of a grant or a waiter: its label, or else the name of its process, cgroup or first pod.
template <class Message>
std::string name_of(const Message& message) {
  if (!message.label().empty()) {
    return message.label();
  }
  if (!message.pods().empty()) {
    return core::cgroup_of_pod(message.pods(0));
  }
  return message.cgroup().empty() ? message.process_name() : message.cgroup();
}

// Of a grant or a waiter: "llama-70b (alice, pid 4121)"
template <class Message>
std::string holder_of(const Message& message) {
  return describe(Use{.pid = message.pid(), .user = message.user(), .name = name_of(message)});
}

}  // namespace gpuadmit::cli
