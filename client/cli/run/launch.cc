#include "client/cli/run/launch.h"

#include <map>

#include "client/cli/engines/checks.h"
#include "client/cli/engines/sizing.h"
#include "client/cli/run/readiness.h"
#include "client/cli/run/variables.h"
#include "core/base/check.h"

namespace gpuadmit::cli {
namespace {

using Placeholders = std::map<std::string, std::string>;

// The fraction is the engine's own kind, if it has one.
Placeholders placeholders_of(const Invocation& call, const v1::Grant& grant,
                             const std::vector<GrantedGpu>& gpus) {
  SizeSetting kind = SizeSetting::kShareOfTotal;
  if (call.engine != nullptr && !call.engine->settings.empty() &&
      is_share(call.engine->settings.begin()->first)) {
    kind = call.engine->settings.begin()->first;
  }
  return {{"bytes", cat(grant.bytes())},
          {"mib", cat(grant.bytes() / kMiB)},
          {"fraction", setting_value(kind, gpus)},
          {"lane", cat(grant.devices(0).lane())}};
}

Status size_engines(const Arguments& arguments, const EngineTable& table,
                    const std::vector<Invocation>& calls, const std::vector<GrantedGpu>& gpus,
                    Launch& launch) {
  for (const Invocation& call : calls) {
    const Status sized = size_engine(call, as_seen_by(call, gpus), launch.command);
    GPUADMIT_TRY(if_certain(call, sized, launch.warnings));
  }
  const Engine* first = calls.empty() ? nullptr : calls[0].engine;
  const bool may_be_any = first == nullptr || first->any_command || !calls[0].source.empty();
  for (const Engine& engine : table.engines) {
    if (engine.any_command && &engine != first && may_be_any && arguments.engine.empty()) {
      size_possible_engine({.engine = &engine}, gpus, launch.command);
    }
  }
  return Done{};
}

}  // namespace

Result<Launch> plan(const Arguments& arguments, const Preflight& preflight, const v1::Grant& grant,
                    std::vector<GrantedGpu> gpus) {
  const Invocation& first = preflight.first_invocation;
  if (preflight.limit_library) {
    const double ceiling = first.engine == nullptr ? 1 : first.engine->ceiling_if_enforced;
    gpus.assign(gpus.size(), {grant.bytes(), grant.bytes(), grant.bytes(), ceiling});
  }
  const Placeholders placeholders = placeholders_of(first, grant, as_seen_by(first, gpus));
  Launch launch{.ready_url = substitute(arguments.ready_url, placeholders)};
  os::Command& command = launch.command;
  for (const std::string& word : arguments.argv) {
    command.arguments.push_back(substitute(word, placeholders));
  }
  const auto variables = variables_of(grant, placeholders.at("fraction"));
  command.environment = {variables.begin(), variables.end()};
  // Placeholders may stand in its settings, or in the name of its config file.
  Argv repeated_warnings;
  GPUADMIT_ASSIGN(const std::vector<Invocation> calls,
                  preflight.invocations(arguments, command.arguments, repeated_warnings));
  if (launch.ready_url.empty() && !calls.empty() &&
      (!preflight.limit_library || arguments.request.gate || !arguments.notify_socket.empty())) {
    launch.ready_url = health_url(calls[0]);
    if (!launch.ready_url.empty() &&
        (!parse_url(launch.ready_url) || contains(launch.ready_url, "$"))) {
      launch.warnings.push_back(cat(quote(launch.ready_url), " cannot be asked, so the start gate ",
                                    arguments.notify_socket.empty() ? "" : "and systemd ",
                                    "will wait for its timeout; use --ready-url"));
    }
  }
  if (!preflight.limit_library) {
    GPUADMIT_TRY(size_engines(arguments, preflight.table, calls, gpus, launch));
  }
  return launch;
}

}  // namespace gpuadmit::cli
