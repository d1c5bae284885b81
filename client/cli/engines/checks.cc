#include "client/cli/engines/checks.h"

#include <algorithm>

#include "core/base/check.h"

namespace gpuadmit::cli {
namespace {

using Place = Invocation::Place;
using Value = Invocation::Value;

// Whether the text takes its value from the grant, and so fits.
bool follows_grant(const std::string& text) {
  return contains(text, "GPUADMIT_") || contains(text, "{fraction}");
}

// So that --gpu-memory-utilization is found as gpu_memory_utilization too.
std::string plain(std::string_view text) {
  std::string letters = lowercase(text);
  std::ranges::replace(letters, '_', '-');
  return letters;
}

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
  const std::optional<Value> hosts = call.any_of(engine.needs_fewer_gpus);
  if (needed <= gpu_count || (hosts && hosts->text != "1") || call.place == Place::kHidden) {
    return Done{};
  }
  return invalid(join(causes, " with "), " needs ", needed, " GPUs, and the grant would have ",
                 gpu_count, "; give `gpuadmit run` --gpus ", needed);
}

// The weights are loaded beside it, and their size is not known here.
Status check_fixed_part(const Invocation& call, std::optional<Bytes> most, Argv& warnings) {
  constexpr Bytes kLeastRoom = kGiB;
  const std::optional<Value> given = call.value(call.engine->fixed_part);
  if (!given) {
    return Done{};
  }
  const Result<Bytes> bytes = parse_size(given->text);
  if (!bytes || (most && saturating_sub(*most, *bytes) < kLeastRoom)) {
    return invalid(spelt(*given),
                   bytes ? cat(" leaves no room for the model in ", format_size(most.value_or(0)))
                         : " is not a size that can be checked",
                   ". Change it or --mem, use --enforce, or size the engine yourself with "
                   "--engine none");
  }
  warnings.push_back(cat("with ", spelt(*given), ", ", call.engine->name,
                         " does not fit itself to the grant; make sure that the ",
                         most ? "other " + format_size(*most - *bytes) : "rest",
                         " covers the model, or use --enforce"));
  return Done{};
}

Status check_bypasses(const Invocation& call, Argv& warnings) {
  const Engine& engine = *call.engine;
  if (const std::optional<Value> bypass = call.any_of(engine.bypasses)) {
    return invalid(spelt(*bypass), " takes ", engine.name, " out of gpuadmit's hands, so it could ",
                   "exceed the grant. Leave it out, use --enforce, or size the engine yourself "
                   "with --engine none");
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
  if (const std::string launcher = dropping_environment(call.launcher); !launcher.empty()) {
    warnings.push_back(cat("`", launcher, "` may drop CUDA_VISIBLE_DEVICES, and ",
                           call.engine->name,
                           " would then not find its GPU. Put `gpuadmit run` after it"));
  }
  return check_gpu_count(call, gpu_count);
}

Status check_sizing(const Invocation& call, std::optional<Bytes> most, Argv& warnings) {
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
      if (contains(given.text, "$") && !follows_grant(given.text)) {
        warnings.push_back(
            cat(spelt(given), " cannot be checked against the grant; use --enforce"));
      }
    }
  }
  GPUADMIT_TRY(check_bypasses(call, warnings));
  return check_fixed_part(call, most, warnings);
}

Status if_certain(const Invocation& call, const Status& status, Argv& warnings) {
  if (status) {
    return status;
  }
  const Error error =
      call.source.empty() ? status.error() : prefixed(printable(call.source), status.error());
  if (call.is_certain && (call.is_literal || error.code == ErrorCode::kFailedPrecondition)) {
    return error;
  }
  warnings.push_back(error.message);
  return Done{};
}

std::string own_size_setting(const EngineTable& table, const Argv& command) {
  constexpr std::size_t kShortestDistinct = 12;
  Recognised found = recognise(table, command);
  const bool may_be_any = found.calls.empty() || found.calls[0].place != Place::kCommand;
  for (const Engine& engine : table.engines) {
    if (engine.any_command && may_be_any) {
      found.calls.push_back({&engine});
    }
  }
  for (Invocation& call : found.calls) {
    std::ignore = call.read_config();
    for (const auto& [kind, names] : call.engine->settings) {
      if (const std::optional<Value> own = call.value(names); own && !follows_grant(own->text)) {
        return own->origin;
      }
    }
  }
  // Scripts and other programs hand such a setting on in ways of their own.
  found.texts.push_back(join(command, " "));
  std::erase_if(found.texts, follows_grant);
  const std::string text = plain(join(found.texts, "\n"));
  for (const Engine& engine : table.engines) {
    for (const auto& [kind, names] : engine.settings) {
      for (const std::string& name : names) {
        if (name.size() >= kShortestDistinct &&
            contains(text, plain(name).substr(is_flag(name) ? 2 : 0))) {
          return name;
        }
      }
    }
  }
  return "";
}

}  // namespace gpuadmit::cli
