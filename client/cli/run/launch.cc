#include "client/cli/run/launch.h"

#include <map>

#include "client/cli/engines/sizing.h"
#include "core/base/check.h"

namespace gpuadmit::cli {
namespace {

using Figures = std::map<std::string, std::string>;

// The fraction is the engine's own kind, if it has one.
Figures figures_of(const Invocation& call, const v1::Grant& grant,
                   const std::vector<GrantedGpu>& gpus) {
  SizeSetting kind = SizeSetting::kShareOfTotal;
  if (call.engine != nullptr && !call.engine->settings.empty() &&
      call.place < Invocation::Place::kFile && is_share(call.engine->settings.begin()->first)) {
    kind = call.engine->settings.begin()->first;
  }
  return {{"bytes", cat(grant.bytes())},
          {"mib", cat(grant.bytes() / kMiB)},
          {"fraction", setting_value(kind, gpus)},
          {"lane", cat(grant.devices(0).lane())}};
}

void add_variables(const v1::Grant& grant, const Figures& figures, os::Command& command) {
  Argv uuids;
  Argv lanes;
  for (const v1::GrantDevice& device : grant.devices()) {
    uuids.push_back(device.uuid());
    lanes.push_back(cat(device.lane()));
  }
  command.environment = {
      {"GPUADMIT_GRANT_ID", grant.id()},     {"GPUADMIT_BYTES", figures.at("bytes")},
      {"GPUADMIT_MIB", figures.at("mib")},   {"GPUADMIT_FRACTION", figures.at("fraction")},
      {"GPUADMIT_LANE", figures.at("lane")}, {"GPUADMIT_LANES", join(lanes, ",")},
      {"GPUADMIT_DEVICES", join(uuids, ",")}};
}

}  // namespace

Result<Launch> plan(const Arguments& arguments, const Approach& approach, const Invocation& call,
                    const v1::Grant& grant, std::vector<GrantedGpu> gpus) {
  if (approach.library) {
    gpus.assign(gpus.size(), {grant.bytes(), grant.bytes(), grant.bytes()});
  }
  gpus = as_seen_by(call, std::move(gpus));
  const Figures figures = figures_of(call, grant, gpus);
  Launch launch{.ready_url = substitute(arguments.ready_url, figures)};
  os::Command& command = launch.command;
  for (const std::string& word : arguments.argv) {
    command.arguments.push_back(substitute(word, figures));
  }
  add_variables(grant, figures, command);
  // Placeholders may stand in its settings, or in the name of its config file.
  Argv repeated_warnings;
  GPUADMIT_ASSIGN(const Invocation real,
                  approach.invocation(arguments, command.arguments, repeated_warnings));
  if (launch.ready_url.empty() && (!approach.library || arguments.request.gate)) {
    launch.ready_url = health_url(real);
  }
  if (approach.library) {
    return launch;
  }
  if (real.engine != nullptr) {
    GPUADMIT_TRY(size_engine(real, gpus, command));
  }
  const bool may_be_any =
      real.engine == nullptr || real.engine->any_command || real.place >= Invocation::Place::kFile;
  for (const Engine& engine : approach.table.engines) {
    if (engine.any_command && &engine != real.engine && may_be_any && arguments.engine.empty()) {
      size_possible_engine({.engine = &engine}, gpus, command);
    }
  }
  return launch;
}

}  // namespace gpuadmit::cli
