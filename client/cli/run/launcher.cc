#include "client/cli/run/launcher.h"

#include <algorithm>

#include "client/cli/engines/sizing.h"
#include "client/cli/run/label.h"
#include "client/cli/run/preload.h"
#include "client/cli/run/readiness.h"
#include "client/cli/values.h"
#include "client/cli/waiting.h"
#include "core/base/check.h"

namespace gpuadmit::cli {

Status Launcher::check_command(const Result<v1::GetStatusResponse>& status) {
  GPUADMIT_ASSIGN(preflight_, examine(arguments_, status && status->enforce_by_default()));
  warn(preflight_.warnings);
  return Done{};
}

// A share of the total that is too large on every GPU is known to be so before the wait.
Status Launcher::check_setting_early(const std::vector<std::string>& allowed) const {
  const AcquireRequest& request = request_;
  const std::optional<Bytes> most = largest_size(request);
  if (!most || preflight_.first_invocation.engine == nullptr ||
      !preflight_.first_invocation.engine->settings.contains(SizeSetting::kShareOfTotal)) {
    return Done{};
  }
  v1::Grant grant;
  grant.set_bytes(*most);
  grant.add_devices();
  std::optional<GrantedGpu> smallest;
  for (const v1::GpuBackendDeviceStartupRecord& record : reachable_.value().records()) {
    const v1::DeviceResourceProfile& profile = record.resource_profile();
    if (profile.grantable_bytes() >= request.bytes &&
        detail::Reachable::is_among(record, allowed) &&
        (!smallest || profile.visible_bytes() < smallest->visible)) {
      smallest =
          GrantedGpu{grant.bytes(), profile.visible_bytes(), 0, profile.terms().util_ceiling()};
    }
  }
  if (smallest) {
    GPUADMIT_TRY(plan(arguments_, preflight_, grant, {*smallest}));
  }
  return Done{};
}

Status Launcher::make_request(const Result<v1::GetStatusResponse>& status) {
  GPUADMIT_TRY(status);
  GPUADMIT_ASSIGN(v1::ListRecordsResponse records,
                  console_.list(v1::ListRecordsRequest(), {stop_}));
  const detail::Reachable& reachable = reachable_.emplace(std::move(records), status->simulated());

  AcquireRequest& request = request_ = arguments_.request;
  request.auto_size = request.auto_size && !preflight_.fills_its_grant;
  GPUADMIT_ASSIGN(request.devices, reachable.allowed(request.devices));
  GPUADMIT_TRY(check_setting_early(request.devices));
  request.wait = kForever;
  request.encloses_command = true;
  if (const Engine* engine = preflight_.first_invocation.engine;
      engine != nullptr && engine->wants_ordinals) {
    request.accepts_mig.reset();
  }
  request.refuse_deadlock = !arguments_.wait;
  request.gate = request.gate || !arguments_.ready_url.empty() ||
                 (!preflight_.limit_library && !health_url(preflight_.first_invocation).empty());
  if (request.label.empty()) {
    request.label = default_label(arguments_.argv);
    if (request.linger > Duration::zero()) {
      warn({cat("your next request with the label ", quote(request.label), " will take over what ",
                "lingers, whatever it runs; give this command a --label of its own")});
    }
  }
  return Done{};
}

Result<v1::AcquireResponse> Launcher::acquire() {
  return acquire_with_progress(console_, arguments_, request_, stop_);
}

Result<Launch> Launcher::prepare(const v1::Grant& grant, const LimitServer* limit,
                                 std::uint64_t restarts) {
  // The wait may have been long, and engines size themselves from what is free now.
  const Engine* engine = preflight_.first_invocation.engine;
  const bool wants_ordinals = engine != nullptr && engine->wants_ordinals;
  v1::GetStatusResponse status;
  if (wants_ordinals || (engine != nullptr && !preflight_.limit_library)) {
    GPUADMIT_ASSIGN(status, console_.fresh_status(stop_));
  }
  std::vector<GrantedGpu> gpus;
  for (const v1::GrantDevice& device : grant.devices()) {
    GrantedGpu& gpu = gpus.emplace_back(
        GrantedGpu{grant.bytes(), device.visible_bytes(), device.visible_bytes()});
    for (const v1::DeviceStatus& one : status.devices()) {
      gpu.free = one.uuid() == device.uuid() ? one.free_bytes() : gpu.free;
    }
    for (const v1::GpuBackendDeviceStartupRecord& record : reachable_.value().records()) {
      if (record.device_ordinal() == device.device_ordinal()) {
        gpu.ceiling = record.resource_profile().terms().util_ceiling();
      }
    }
  }
  GPUADMIT_ASSIGN(Launch launch, plan(arguments_, preflight_, grant, gpus));
  warn(launch.warnings);
  if (!arguments_.ready_url.empty()) {
    GPUADMIT_TRY(parse_url(launch.ready_url));
  }
  // CUDA may leave out a GPU that is in trouble, which shifts the ordinals of the others.
  const auto is_in_trouble = [](const v1::DeviceStatus& one) {
    return one.health() == v1::DeviceStatus::FAULTED || one.health() == v1::DeviceStatus::UNKNOWN;
  };
  const bool by_ordinal = wants_ordinals && std::none_of(status.devices().begin(),
                                                         status.devices().end(), is_in_trouble);
  if (wants_ordinals && grant.devices(0).uuid().starts_with("MIG-")) {
    warn(
        {"a MIG instance can be named only by its UUID, which some releases of this engine cannot "
         "read; see MIG in docs/devices.md"});
  }
  auto& environment = launch.command.environment;
  environment["CUDA_VISIBLE_DEVICES"] = reachable_.value().visible_devices(grant, by_ordinal);
  environment["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID";
  environment["GPUADMIT_SOCKET"] = console_.daemon.socket();
  // The limit of a `run` around this one is not this grant's.
  if (limit != nullptr || !os::environment_variable(limit::kVariable).empty()) {
    environment[limit::kVariable] = limit != nullptr ? limit->variable() : "";
  }
  if (arguments_.requeue) {
    environment["GPUADMIT_RESTARTS"] = cat(restarts);
  }
  if (preflight_.limit_library) {
    preload(*preflight_.limit_library, launch.command);
  }
  pass_into_apptainer(preflight_.limit_library, launch.command);
  return launch;
}

}  // namespace gpuadmit::cli
