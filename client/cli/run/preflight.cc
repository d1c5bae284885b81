#include "client/cli/run/preflight.h"

#include <algorithm>

#include "client/cli/console.h"
#include "client/cli/engines/checks.h"
#include "client/cli/engines/recognise.h"
#include "client/cli/run/preload.h"
#include "client/cli/run/readiness.h"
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
      "IMAGE run ", enforces ? "--enforce " : "", "--mem ", arguments.request.bytes / kMiB,
      "MiB -- COMMAND...");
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

// The config's default must not change what a command has meant so far, or keep it from starting.
Result<std::optional<std::string>> choose_library(const Arguments& arguments, bool by_default,
                                                  const EngineTable& table, const Invocation& call,
                                                  Argv& warnings) {
  if (!arguments.enforce.value_or(by_default)) {
    return std::optional<std::string>();
  }
  const Result<std::string> library = find_limit_library();
  if (arguments.enforce) {
    return library ? Result(std::optional(*library)) : prefixed("--enforce", library.error());
  }
  const std::optional<Invocation::Value> own = own_size_setting(table, call, arguments.argv);
  if (library && !own) {
    return std::optional(*library);
  }
  warnings.push_back(cat("this command is not enforced, though that is the default here: ",
                         library ? cat(own->origin, " would then refer to the grant, and not to ",
                                       "the GPU. Leave it out, or give --enforce or --no-enforce")
                                 : library.error().message));
  return std::optional<std::string>();
}

Status check(const Arguments& arguments, const Approach& approach, const Invocation& call,
             Argv& warnings) {
  const AcquireRequest& request = arguments.request;
  const bool is_enforced = approach.library.has_value();
  if (call.place < Invocation::Place::kFile) {
    GPUADMIT_TRY(refuse_own_selection(call.launcher));
  }
  // The library follows `env -i` by itself.
  if (const std::string launcher = dropping_environment(shell_words(arguments.argv));
      is_enforced && !launcher.empty() && launcher != "env") {
    warnings.push_back(cat("`", launcher, "` may start the command without the limit. Put ",
                           "`gpuadmit run` after it"));
  }
  for (const Engine& engine : approach.table.engines) {
    if (engine.any_command && &engine != call.engine) {
      GPUADMIT_TRY(check_placement({&engine, call.place, "", call.launcher}, request.gpu_count,
                                   is_enforced || !arguments.engine.empty(), warnings));
    }
  }
  if (call.engine == nullptr) {
    return Done{};
  }
  GPUADMIT_TRY(check_placement(call, request.gpu_count, is_enforced, warnings));
  return is_enforced ? Done{}
                     : check_sizing(call, request.max_bytes.value_or(request.bytes), warnings);
}

Result<Invocation> find_engine(const EngineTable& table, const std::string& named,
                               const Argv& command) {
  if (!named.empty()) {
    GPUADMIT_ASSIGN(const Engine* const engine, table.named(named));
    return engine == nullptr ? Invocation() : invocation_of(*engine, command);
  }
  Invocation call = recognise(table, command);
  // A command that sets the variable of an engine that any command could be, is that engine.
  for (const Engine& engine : table.engines) {
    for (const auto& [kind, names] : engine.settings) {
      const auto is_set = [&](const std::string& name) {
        return assigned(call.launcher, name).has_value();
      };
      if (call.engine == nullptr && engine.any_command && std::ranges::any_of(names, is_set)) {
        call.engine = &engine;
      }
    }
  }
  return call;
}

}  // namespace

Result<Invocation> Approach::invocation(const Arguments& arguments, const Argv& command,
                                        Argv& warnings) const {
  GPUADMIT_ASSIGN(Invocation call, find_engine(table, arguments.engine, command));
  if (call.engine == nullptr || call.place >= Invocation::Place::kFile) {
    return call;
  }
  if (const Status read = call.read_config(); !read) {
    if (read.error().code == ErrorCode::kInvalidArgument) {
      return read.error();
    }
    warnings.push_back(cat(read.error().message, ", so a port or a size in it goes unseen; ",
                           "give those as flags, or use --enforce"));
  }
  return call;
}

Result<Approach> preflight(const Arguments& arguments, bool enforce_by_default) {
  GPUADMIT_TRY(refuse_containers(arguments));
  GPUADMIT_TRY(refuse_own_selection(shell_words(arguments.argv)));
  if (const auto url = parse_url(substitute(arguments.ready_url, {{"lane", "1"}}));
      !url && !arguments.ready_url.empty()) {
    return invalid("--ready-url: ", url.error().message);
  }
  Approach approach;
  Argv warnings;
  GPUADMIT_ASSIGN(approach.table, load_engines());
  GPUADMIT_ASSIGN(const Invocation call, approach.invocation(arguments, arguments.argv, warnings));
  Argv unseen = std::exchange(warnings, {});
  GPUADMIT_ASSIGN(approach.library,
                  choose_library(arguments, enforce_by_default, approach.table, call, warnings));
  GPUADMIT_TRY(check(arguments, approach, call, warnings));
  if (!approach.library) {
    warnings.insert(warnings.end(), unseen.begin(), unseen.end());
  }
  for (const std::string& warning : warnings) {
    say("gpuadmit: " + warning);
  }
  return approach;
}

}  // namespace gpuadmit::cli
