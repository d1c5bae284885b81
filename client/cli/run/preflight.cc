#include "client/cli/run/preflight.h"

#include <algorithm>

#include "client/cli/console.h"
#include "client/cli/run/readiness.h"
#include "core/base/check.h"
#include "os/paths.h"

namespace gpuadmit::cli {
namespace {

const Engine* recognise_in_script(const Argv& script) {
  for (auto start = script.begin(); start != script.end(); ++start) {
    const Engine* engine = recognise({start, script.end()});
    // A bare name may be that of a folder or an environment.
    if (engine != nullptr &&
        (*start != engine->name || (start + 1 != script.end() && start[1] == "serve"))) {
      return engine;
    }
  }
  return nullptr;
}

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
  return invalid("a container's processes do not descend from `", printable(*program),
                 "`, so they would be charged twice. Run gpuadmit inside the container:\n  ",
                 "docker run --gpus all -v ", folder, ":", folder,
                 " -e GPUADMIT_SOCKET=", shell_quoted(socket), " \\\n    -v ",
                 shell_quoted(os::read_link("/proc/self/exe")),
                 ":/gpuadmit:ro --entrypoint /gpuadmit \\\n    IMAGE run --mem ",
                 arguments.request.bytes / kMiB, "MiB -- COMMAND...");
}

Status refuse_own_selection(const Argv& command) {
  const auto value = assigned(command, "CUDA_VISIBLE_DEVICES");
  // One that the shell works out may well come from ours.
  if (value && !value->empty() && value->find('$') == std::string::npos) {
    return invalid("CUDA_VISIBLE_DEVICES=", printable(*value),
                   " in the command could select a GPU that is not the granted one. Set it before "
                   "`gpuadmit run`, or use --device");
  }
  return Done{};
}

void warn_of_pins(const Engine& engine, const Argv& command) {
  for (const std::string& pin : engine.pins) {
    if (const Argv values = settings_of(command, pin); !values.empty() && values.back() != "auto") {
      say(cat("gpuadmit: with ", pin, " ", printable(values.back()), ", ", engine.name,
              " cannot fit the model to the grant; make sure that --mem covers it"));
    }
  }
}

Status refuse_bypasses(const Engine& engine, const Argv& words) {
  for (const std::string& bypass : engine.bypasses) {
    const std::vector<std::string_view> parts = split(bypass, "=");
    for (const std::string& value : settings_of(words, std::string(parts[0]))) {
      if (parts.size() == 1 || std::ranges::count(split(parts[1], "|"), lowercase(value)) > 0) {
        return invalid(
            parts[0], " ", printable(value), " takes ", engine.name,
            " out of gpuadmit's hands, so it could ",
            "exceed the grant. Leave it out, or size the engine yourself with --engine none");
      }
    }
  }
  return Done{};
}

}  // namespace

Result<const Engine*> preflight(const Arguments& arguments) {
  GPUADMIT_TRY(refuse_containers(arguments));
  GPUADMIT_TRY(refuse_own_selection(arguments.argv));
  if (const auto url = parse_url(substitute(arguments.ready_url, {{"lane", "1"}}));
      !url && !arguments.ready_url.empty()) {
    return invalid("--ready-url: ", url.error().message);
  }
  const std::optional<Argv> script = script_of(arguments.argv);
  const Engine* engine = script ? recognise_in_script(*script) : recognise(arguments.argv);
  for (const std::string& variable : engine_named("jax")->variables) {
    engine = engine == nullptr && assigned(arguments.argv, variable) ? engine_named("jax") : engine;
  }
  if (!arguments.engine.empty()) {
    engine = engine_named(arguments.engine);
  }
  if (engine != nullptr) {
    GPUADMIT_TRY(refuse_bypasses(*engine, arguments.argv));
    warn_of_pins(*engine, arguments.argv);
  }
  return engine;
}

}  // namespace gpuadmit::cli
