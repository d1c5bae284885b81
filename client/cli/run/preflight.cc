#include "client/cli/run/preflight.h"

#include <algorithm>

#include "client/cli/console.h"
#include "client/cli/engines/checks.h"
#include "client/cli/engines/recognise.h"
#include "client/cli/run/preload.h"
#include "client/cli/run/readiness.h"
#include "client/cli/values.h"
#include "core/base/check.h"
#include "os/paths.h"

namespace gpuadmit::cli {
namespace {

Status refuse_containers(const Arguments& arguments) {
  const Argv& words = arguments.argv;
  const Argv candidates = shell_words(words);
  const auto program = std::ranges::find_if(candidates, [](const std::string& word) {
    return is_one_of(word, {"docker", "docker-compose", "podman", "nerdctl"});
  });
  const Argv starters = {"run", "exec", "start", "up"};
  const Argv all = script_of(words).value_or(words);
  if (program == candidates.end() ||
      std::find_first_of(std::ranges::find(all, *program), all.end(), starters.begin(),
                         starters.end()) == all.end()) {
    return Done{};
  }
  const std::string socket = os::absolute(os::find_socket(arguments.socket));
  const std::string folder = shell_quoted(os::parent_of(socket));
  const Result<std::string> library = find_limit_library();
  const bool enforces = arguments.enforce.value_or(false) && library;
  return invalid(
      "a container's processes do not descend from `", printable(*program),
      "`, so they would be charged twice. Run gpuadmit inside the container:\n  ",
      "docker run --gpus all -v ", folder, ":", folder,
      " -e GPUADMIT_SOCKET=", shell_quoted(socket), " \\\n    -v ",
      shell_quoted(os::read_link("/proc/self/exe")),
      ":/gpuadmit:ro --entrypoint /gpuadmit \\\n    ",
      enforces ? cat("-v ", shell_quoted(*library), ":/", base_name(*library), ":ro \\\n    ") : "",
      "IMAGE run ", enforces ? "--enforce " : "", "--mem ", format_memory(arguments.request),
      " -- COMMAND...");
}

Status refuse_own_selection(const Argv& words) {
  const auto value = assigned(words, "CUDA_VISIBLE_DEVICES");
  // One that the shell works out may well come from ours.
  if (value && !value->empty() && value->find('$') == std::string::npos) {
    return invalid("CUDA_VISIBLE_DEVICES=", printable(*value),
                   " in the command could select a GPU that is not the granted one. Set it before "
                   "`gpuadmit run`, or use --device");
  }
  return Done{};
}

// The program, such as sudo, that may start the command without the library. `env -i` does not
// count, since the library puts itself back into the environment of what `env` starts.
std::string dropping_limit(const Argv& command, const std::vector<Invocation>& calls) {
  Argv words = shell_words(command);
  for (const Invocation& call : calls) {
    words.insert(words.end(), call.launcher.begin(), call.launcher.end());
  }
  std::erase_if(words, [](const std::string& word) { return is_one_of(word, {"env"}); });
  return dropping_environment(words);
}

// The config's default must not change what a command has meant so far, keep it from starting, or
// leave it with neither a limit nor a size.
Result<std::optional<std::string>> choose_library(const Arguments& arguments, bool by_default,
                                                  const EngineTable& table,
                                                  const std::string& dropper, Argv& warnings) {
  if (!arguments.enforce.value_or(by_default)) {
    return std::optional<std::string>();
  }
  const Result<std::string> library = find_limit_library();
  const std::string dropped =
      dropper.empty()
          ? ""
          : cat("`", dropper,
                "` may start the command without the limit. Put `gpuadmit run` after it");
  if (arguments.enforce) {
    if (!dropped.empty()) {
      warnings.push_back(dropped);
    }
    return library ? Result(std::optional(*library)) : prefixed("--enforce", library.error());
  }
  const std::string own = own_size_setting(table, arguments.argv);
  const std::string obstacle =
      !library      ? library.error().message
      : own.empty() ? dropped
                    : cat(own, " would then refer to the grant, and not to the GPU. Leave it out, ",
                          "or give --enforce or --no-enforce");
  if (obstacle.empty()) {
    return std::optional(*library);
  }
  warnings.push_back("this command is not enforced, though that is the default here: " + obstacle);
  return std::optional<std::string>();
}

Status check_invocation(const AcquireRequest& request, bool is_enforced, const Invocation& call,
                        Argv& warnings) {
  // A script's file that picks GPU 0 is right on a host that has only that one.
  Invocation unsure = call;
  unsure.is_certain = call.source.empty();
  GPUADMIT_TRY(if_certain(unsure, refuse_own_selection(call.launcher), warnings));
  GPUADMIT_TRY(
      if_certain(call, check_placement(call, request.gpu_count, is_enforced, warnings), warnings));
  return is_enforced
             ? Done{}
             : if_certain(call, check_sizing(call, largest_size(request), warnings), warnings);
}

// An engine that fills its grant peaks at the size that it was given, so the margin of `--mem auto`
// would make it grow with every run.
Status check_auto(const AcquireRequest& request, const Invocation& call, Preflight& preflight) {
  const auto fills = [](const auto& setting) { return is_share(setting.first); };
  if (!request.auto_size || call.value(call.engine->fixed_part) ||
      std::ranges::none_of(call.engine->settings, fills)) {
    return Done{};
  }
  const std::string why = cat("--mem auto: ", call.engine->name,
                              " fills whatever it is given, so it has no peak to learn from");
  if (request.bytes == 0) {
    return invalid(why, "; give it a size or a share, such as 40GiB or 50%");
  }
  preflight.warnings.push_back(cat(why, ". It gets ", format_size(request.bytes), " each time"));
  preflight.fills_its_grant = true;
  return Done{};
}

void warn_of_whole_command(const Arguments& arguments, const EngineTable& table,
                           const std::vector<Invocation>& calls, Argv& warnings) {
  if (const auto count = std::ranges::count_if(calls, &Invocation::is_certain); count > 1) {
    warnings.push_back(
        cat("the command starts ", count, " engines, and each may take the whole ",
            "grant. If they run at once, use --enforce, or a `gpuadmit run` for each"));
  }
  for (const Engine& engine : table.engines) {
    if (engine.any_command && calls.empty() && arguments.engine.empty()) {
      Argv own = shell_words(arguments.argv);
      std::erase_if(own, [](const std::string& word) { return !contains(word, "="); });
      std::ignore = check_placement({.engine = &engine, .launcher = own}, 1, false, warnings);
    }
  }
}

Result<std::vector<Invocation>> find_engines(const EngineTable& table, const std::string& named,
                                             const Argv& command) {
  if (!named.empty()) {
    GPUADMIT_ASSIGN(const Engine* const engine, table.named(named));
    return engine == nullptr ? std::vector<Invocation>()
                             : std::vector{invocation_of(*engine, command)};
  }
  std::vector<Invocation> calls = recognise(table, command).calls;
  // An engine such as JAX can be inside any command. One that sets its variable is taken to use it.
  const Argv words = shell_words(command);
  const auto is_set = [&](const std::string& name) { return assigned(words, name).has_value(); };
  for (const Engine& engine : table.engines) {
    for (const auto& [kind, names] : engine.settings) {
      if (calls.empty() && engine.any_command && std::ranges::any_of(names, is_set)) {
        calls.push_back({.engine = &engine, .launcher = words});
      }
    }
  }
  return calls;
}

}  // namespace

Result<std::vector<Invocation>> Preflight::invocations(const Arguments& arguments,
                                                       const Argv& command,
                                                       Argv& config_warnings) const {
  GPUADMIT_ASSIGN(std::vector<Invocation> found, find_engines(table, arguments.engine, command));
  for (Invocation& call : found) {
    const Status read = call.place == Invocation::Place::kHidden ? Done{} : call.read_config();
    if (read || read.error().code == ErrorCode::kInvalidArgument) {
      GPUADMIT_TRY(if_certain(call, read, config_warnings));
    } else {
      call.is_certain = call.is_certain && call.place == Invocation::Place::kCommand;
      config_warnings.push_back(cat(read.error().message,
                                    ", so a port or a size in it goes unseen; ",
                                    "give those as flags, or use --enforce"));
    }
  }
  return found;
}

Result<Preflight> examine(const Arguments& arguments, bool enforce_by_default) {
  GPUADMIT_TRY(refuse_containers(arguments));
  GPUADMIT_TRY(refuse_own_selection(shell_words(arguments.argv)));
  if (const auto url = parse_url(substitute(arguments.ready_url, {{"lane", "1"}}));
      !url && !arguments.ready_url.empty()) {
    return invalid("--ready-url: ", url.error().message);
  }
  Preflight preflight;
  Argv& warnings = preflight.warnings;
  Argv config_warnings;
  GPUADMIT_ASSIGN(preflight.table, load_engines());
  GPUADMIT_ASSIGN(const std::vector<Invocation> calls,
                  preflight.invocations(arguments, arguments.argv, config_warnings));
  GPUADMIT_ASSIGN(preflight.limit_library,
                  choose_library(arguments, enforce_by_default, preflight.table,
                                 dropping_limit(arguments.argv, calls), warnings));
  for (const Invocation& call : calls) {
    GPUADMIT_TRY(
        check_invocation(arguments.request, preflight.limit_library.has_value(), call, warnings));
    GPUADMIT_TRY(check_auto(arguments.request, call, preflight));
  }
  if (!preflight.limit_library) {
    warn_of_whole_command(arguments, preflight.table, calls, warnings);
  }
  if (!preflight.limit_library || arguments.request.gate) {
    warnings.insert(warnings.end(), config_warnings.begin(), config_warnings.end());
  }
  preflight.first_invocation = calls.empty() ? Invocation() : calls.front();
  return preflight;
}

void warn(const Argv& warnings) {
  for (auto one = warnings.begin(); one != warnings.end(); ++one) {
    if (std::find(warnings.begin(), one, *one) == one) {
      say("gpuadmit: " + *one);
    }
  }
}

}  // namespace gpuadmit::cli
