#include "client/cli/engines/checks.h"

#include <algorithm>

#include "client/cli/engines/recognise.h"
#include "core/base/check.h"

namespace gpuadmit::cli {
namespace {

using Place = Invocation::Place;
using Value = Invocation::Value;

std::string spelt(const Value& value) {
  return cat(value.origin, value.text.empty() ? "" : " ", printable(value.text));
}

Status check_gpu_count(const Invocation& call, std::uint32_t gpu_count) {
  const Engine& engine = *call.engine;
  std::uint64_t needed = 1;
  Argv causes;
  for (const Argv* names :
       {&engine.tensor_parallel, &engine.pipeline_parallel, &engine.data_parallel}) {
    const std::optional<Value> given = call.value(*names);
    if (const auto count = parse_integer<std::uint16_t>(given ? given->text : ""); count > 1) {
      needed *= *count;
      causes.push_back(spelt(*given));
    }
  }
  const std::optional<Value> hosts = call.any_of(engine.spans_hosts);
  if (needed <= gpu_count || (hosts && hosts->text != "1") || call.place >= Place::kFile) {
    return Done{};
  }
  return invalid(join(causes, " with "), " needs ", needed, " GPUs, and the grant would have ",
                 gpu_count, "; give `gpuadmit run` --gpus ", needed);
}

// The weights are loaded beside it, and their size is not known here.
Status check_fixed_part(const Invocation& call, Bytes most, Argv& warnings) {
  constexpr Bytes kLeastRoom = kGiB;
  const std::optional<Value> given = call.value(call.engine->fixed_part);
  if (!given) {
    return Done{};
  }
  const Result<Bytes> bytes = parse_size(given->text);
  if (!bytes || saturating_sub(most, *bytes) < kLeastRoom) {
    return invalid(spelt(*given),
                   bytes ? cat(" leaves no room for the model in ", format_size(most))
                         : " is not a size that can be checked",
                   ". Change it or --mem, use --enforce, or size the engine yourself with "
                   "--engine none");
  }
  warnings.push_back(cat("with ", spelt(*given), ", ", call.engine->name,
                         " does not fit itself to the grant; make sure that the other ",
                         format_size(most - *bytes), " covers the model, or use --enforce"));
  return Done{};
}

// A script's file may never run that line, so nothing in it is refused.
Status check_bypasses(const Invocation& call, Argv& warnings) {
  const Engine& engine = *call.engine;
  if (const std::optional<Value> bypass = call.any_of(engine.bypasses)) {
    const std::string problem = cat(
        spelt(*bypass), " takes ", engine.name, " out of gpuadmit's hands, so it could exceed ",
        "the grant. Leave it out, use --enforce, or size the engine yourself with --engine none");
    if (call.place < Place::kFile) {
      return invalid(problem);
    }
    warnings.push_back(problem);
  }
  if (const std::optional<Value> pin = call.any_of(engine.pins)) {
    warnings.push_back(cat("with ", spelt(*pin), ", ", engine.name,
                           " cannot fit the model to the grant; make sure that --mem covers it"));
  }
  return Done{};
}

}  // namespace

Status check_placement(const Invocation& call, std::uint32_t gpu_count, bool is_enforced,
                       Argv& warnings) {
  for (const Engine::Warning& warning : call.engine->warnings) {
    if (const std::optional<Value> cause = call.any_of(warning.when);
        cause && (warning.even_if_enforced || !is_enforced)) {
      warnings.push_back(cat("with ", spelt(*cause), ", ", printable(warning.say)));
    }
  }
  return check_gpu_count(call, gpu_count);
}

Status check_sizing(const Invocation& call, Bytes most, Argv& warnings) {
  const Engine& engine = *call.engine;
  if (call.place == Place::kHidden) {
    warnings.push_back(cat(printable(call.source), " seems to use ", engine.name,
                           ", which cannot be sized there and may take most of the GPU. Use "
                           "--enforce, or have it read GPUADMIT_FRACTION"));
    return Done{};
  }
  if (engine.settings.empty() && engine.environment.empty()) {
    return invalid(engine.name, " has no setting that would keep it within the grant. Use ",
                   "--enforce, or size it yourself with --engine none");
  }
  for (const auto& [kind, names] : engine.settings) {
    for (const Value& given : call.values(names)) {
      if (given.text.find('$') != std::string::npos && !follows_grant(given.text)) {
        warnings.push_back(
            cat(spelt(given), " cannot be checked against the grant; use --enforce"));
      }
    }
  }
  GPUADMIT_TRY(check_bypasses(call, warnings));
  return call.place == Place::kFile ? Done{} : check_fixed_part(call, most, warnings);
}

std::optional<Value> own_size_setting(const EngineTable& table, const Invocation& call,
                                      const Argv& command) {
  for (const Engine& engine : table.engines) {
    // A script may pass a flag on to an engine. The start of one is then some other flag.
    Engine exact = engine;
    exact.abbreviates = false;
    const Invocation as_this = &engine == call.engine ? call : invocation_of(exact, command);
    for (const auto& [kind, names] : engine.settings) {
      for (const Value& given : as_this.values(names)) {
        if (!follows_grant(given.text) && given.text != "{fraction}") {
          return given;
        }
      }
    }
  }
  return std::nullopt;
}

}  // namespace gpuadmit::cli
