#include "core/schedule/resolve.h"

#include <algorithm>

#include "core/base/check.h"

namespace gpuadmit::core {
namespace {

// What holders and all their contexts can have of it.
Bytes whole_of(const Record* record) {
  const DeviceResourceProfile& profile = record->resource_profile;
  return profile.grantable_bytes + profile.terms.driver_fixed_bytes;
}

}  // namespace

Result<Bytes> size_of_share(const Devices& devices, const Request& request, std::uint32_t ppm) {
  std::vector<const Record*> usable;
  for (const auto& device : devices) {
    if (device->suits(request) && device->record->installed()) {
      usable.push_back(device->record.get());
    }
  }
  if (usable.size() < request.gpu_count) {
    return kMaxDeviceBytes;
  }
  std::ranges::sort(usable, std::greater<>(), whole_of);
  // GPUs of one model differ a little, and a share must not rule any of them out.
  const Bytes alike = whole_of(usable[request.gpu_count - 1]) / 50 * 49;
  std::erase_if(usable, [&](const Record* one) { return whole_of(one) < alike; });
  const Record* smallest = usable.back();
  const Bytes whole = whole_of(smallest);
  const Bytes share = whole / kWholeShare * ppm + whole % kWholeShare * ppm / kWholeShare;
  const Bytes contexts =
      smallest->context_bytes(std::uint64_t{std::max(1U, request.processes)} + 1);
  if (share <= contexts) {
    return invalid(
        "share_ppm: that share of GPU ", smallest->device_ordinal, " is ", format_size(share),
        ", and its CUDA contexts alone take ", format_size(contexts),
        contexts < whole ? cat("; write ", contexts * 100 / whole + 1, "% or more") : "");
  }
  return share - contexts;
}

void keep_to_whole_gpus(const Devices& devices, bool is_strict, Request& request) {
  std::vector<DeviceId> whole;
  bool has_instance = false;
  bool has_other = false;
  for (const auto& device : devices) {
    const Record& record = *device->record;
    if (device->suits(request) && record.facts.mig_instance) {
      has_instance = true;
    } else if (device->suits(request)) {
      whole.push_back(device->id);
      has_other = has_other || is_strict || record.installed() ||
                  record.memory_manager_installation.retry_can_help;
    }
  }
  if (has_instance && has_other) {
    request.devices = std::move(whole);
  }
}

void keep_to_adopted_devices(const Devices& devices, Request& request) {
  std::multimap<Bytes, DeviceId, std::greater<>> used;
  const Claim claim{.holder = holder_of(request, {}), .adopt = true};
  for (const auto& device : devices) {
    const ProcessTable& processes = device->account.processes();
    if (!processes.claimed(claim).empty() && device->suits(request)) {
      used.emplace(processes.claimed_bytes(claim), device->id);
    }
  }
  if (used.size() >= request.gpu_count) {
    request.devices.clear();
    for (auto one = used.begin(); request.devices.size() < request.gpu_count; ++one) {
      request.devices.push_back(one->second);
    }
  }
}

}  // namespace gpuadmit::core
