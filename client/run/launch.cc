#include "client/run/launch.h"

#include <algorithm>
#include <map>

#include "client/cli/console.h"
#include "client/run/readiness.h"
#include "core/check.h"
#include "os/paths.h"

namespace gpuadmit::cli {
namespace {

bool is_one_of(const std::string& path, const Words& programs) {
  return std::ranges::find(programs, base_name(path)) != programs.end();
}

// Each value that the command gives a flag, as "--flag value" or "--flag=value". Engines take
// underscores for dashes.
Words values_of(const Words& command, std::string_view flag) {
  Words values;
  for (auto word = command.begin(); word != command.end(); ++word) {
    const std::size_t equals = word->find('=');
    std::string name = word->substr(0, equals);
    std::ranges::replace(name, '_', '-');
    if (name == flag) {
      const bool is_last = word + 1 == command.end();
      values.push_back(equals != std::string::npos ? word->substr(equals + 1)
                       : is_last                   ? ""
                                                   : word[1]);
    }
  }
  return values;
}

// The words of the script in `sh -c SCRIPT`, roughly, or nothing for another kind of command.
std::optional<Words> script_of(const Words& command) {
  const auto option = std::ranges::find_if(command, [](const std::string& word) {
    return word.starts_with('-') && !word.starts_with("--") && word.ends_with('c');
  });
  if (!is_one_of(command.front(), {"sh", "bash", "dash", "zsh"}) || command.end() - option < 2) {
    return std::nullopt;
  }
  const std::vector<std::string_view> words = split(option[1], " \t\n;&|()\"'");
  return Words(words.begin(), words.end());
}

// The words among which the command may set a variable or start another program.
Words shell_words(const Words& command) {
  const bool launches =
      is_launcher(base_name(command.front())) || is_one_of(command.front(), {"sudo", "doas"});
  return script_of(command).value_or(launches ? command : Words{command.front()});
}

// As in `env NAME=VALUE program`.
std::optional<std::string> assigned(const Words& command, const std::string& variable) {
  std::optional<std::string> value;
  for (const std::string& word : shell_words(command)) {
    if (word.starts_with(variable + "=")) {
      value = word.substr(variable.size() + 1);
    }
  }
  return value;
}

// Each value that the engine would see for one of its flags or variables.
Words settings_of(const Words& command, const std::string& name) {
  if (name.starts_with('-')) {
    return values_of(script_of(command).value_or(command), name);
  }
  const std::string value =
      assigned(command, name).value_or(os::environment_variable(name.c_str()));
  return value.empty() ? Words() : Words{value};
}

const Engine* recognise_in_script(const Words& script) {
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
  const Words& words = arguments.words;
  const Words candidates = shell_words(words);
  const auto program = std::ranges::find_if(candidates, [](const std::string& word) {
    return is_one_of(word, {"docker", "docker-compose", "podman", "nerdctl"});
  });
  const Words starters = {"run", "exec", "start", "up"};
  const Words all = script_of(words).value_or(words);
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

Status refuse_own_selection(const Words& command) {
  const auto value = assigned(command, "CUDA_VISIBLE_DEVICES");
  // One that the shell works out may well come from ours.
  if (value && !value->empty() && value->find('$') == std::string::npos) {
    return invalid("CUDA_VISIBLE_DEVICES=", printable(*value),
                   " in the command could select a GPU that is not the granted one. Set it before "
                   "`gpuadmit run`, or use --device");
  }
  return Done{};
}

void warn_of_pins(const Engine& engine, const Words& command) {
  for (const std::string& pin : engine.pins) {
    if (const Words values = settings_of(command, pin);
        !values.empty() && values.back() != "auto") {
      say(cat("gpuadmit: with ", pin, " ", printable(values.back()), ", ", engine.name,
              " cannot fit the model to the grant; make sure that --mem covers it"));
    }
  }
}

Status refuse_bypasses(const Engine& engine, const Words& words) {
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

std::string substitute(std::string text, const std::map<std::string, std::string>& figures) {
  for (const auto& [name, value] : figures) {
    const std::string mark = cat("{", name, "}");
    for (std::size_t at = 0; (at = text.find(mark, at)) != std::string::npos;) {
      // A shell's own ${bytes} is not ours.
      const bool is_ours = at == 0 || text[at - 1] != '$';
      text.replace(at, mark.size(), is_ours ? value : mark);
      ++at;
    }
  }
  return text;
}

Status set_knob(const Engine& engine, const std::vector<Room>& rooms, os::Command& command) {
  bool is_set = false;
  for (const Words* names : {&engine.flags, &engine.variables}) {
    for (const std::string& name : *names) {
      for (const std::string& value : settings_of(command.arguments, name)) {
        is_set = true;
        if (value.find("GPUADMIT_FRACTION") == std::string::npos) {
          GPUADMIT_TRY(check_knob(engine.knob, rooms, name, value));
        }
      }
    }
  }
  if (is_set) {
    return Done{};
  }
  const std::string value = knob_value(engine.knob, rooms);
  if (!engine.variables.empty()) {
    command.environment[engine.variables.front()] = value;
  } else if (!script_of(command.arguments)) {
    command.arguments.insert(command.arguments.end(), {engine.flags.front(), value});
  } else {
    return invalid("a flag cannot be added to a shell's script; write ", engine.flags.front(),
                   " {fraction} in it, or use --engine none");
  }
  return Done{};
}

// Nothing in a command shows that it is JAX, so any command gets JAX's variable. JAX refuses to
// start when both of its spellings have a value.
void limit_jax(const std::vector<Room>& rooms, os::Command& command) {
  const Engine& jax = *engine_named("jax");
  if (!set_knob(jax, rooms, command)) {
    for (const std::string& variable : jax.variables) {
      command.environment[variable] = "";
    }
    command.environment[jax.variables.front()] = knob_value(jax.knob, rooms);
  }
}

std::string health_url(const Engine& engine, const Words& command) {
  const auto setting = [&](const char* flag, const std::string& variable,
                           const std::string& otherwise) {
    Words values = settings_of(command, flag);
    values = values.empty() && !variable.empty() ? settings_of(command, variable) : values;
    return values.empty() ? otherwise : values.back();
  };
  std::string host = setting("--host", engine.host_variable, "0.0.0.0");
  host = host == "0.0.0.0" ? "127.0.0.1" : host == "::" ? "::1" : host;
  return cat("http://", host.find(':') == std::string::npos ? host : cat("[", host, "]"), ":",
             setting("--port", engine.port_variable, cat(engine.port)), "/health");
}

}  // namespace

std::string shell_quoted(const std::string& word) {
  constexpr std::string_view kPlain =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,:/@%";
  if (!word.empty() && word.find_first_not_of(kPlain) == std::string::npos) {
    return word;
  }
  std::string quoted = "'";
  for (const char letter : word) {
    quoted += letter == '\'' ? R"('\'')" : std::string(1, letter);
  }
  return quoted + "'";
}

Result<const Engine*> examine(const Arguments& arguments) {
  GPUADMIT_TRY(refuse_containers(arguments));
  GPUADMIT_TRY(refuse_own_selection(arguments.words));
  if (const auto url = parse_url(substitute(arguments.ready_url, {{"lane", "1"}}));
      !url && !arguments.ready_url.empty()) {
    return invalid("--ready-url: ", url.error().message);
  }
  const std::optional<Words> script = script_of(arguments.words);
  const Engine* engine = script ? recognise_in_script(*script) : recognise(arguments.words);
  for (const std::string& variable : engine_named("jax")->variables) {
    engine =
        engine == nullptr && assigned(arguments.words, variable) ? engine_named("jax") : engine;
  }
  if (!arguments.engine.empty()) {
    engine = engine_named(arguments.engine);
  }
  if (engine != nullptr) {
    GPUADMIT_TRY(refuse_bypasses(*engine, arguments.words));
    warn_of_pins(*engine, arguments.words);
  }
  return engine;
}

Result<Launch> plan(const Arguments& arguments, const Engine* engine, const v1::Grant& grant,
                    const std::vector<Room>& rooms) {
  const bool of_free = engine != nullptr && engine->knob == Knob::kShareOfFree;
  const std::map<std::string, std::string> figures = {
      {"bytes", cat(grant.bytes())},
      {"mib", cat(grant.bytes() / kMiB)},
      {"fraction", knob_value(of_free ? Knob::kShareOfFree : Knob::kShareOfTotal, rooms)},
      {"lane", cat(grant.devices(0).lane())}};
  Launch launch{.ready_url = substitute(arguments.ready_url, figures)};
  os::Command& command = launch.command;
  for (const std::string& word : arguments.words) {
    command.arguments.push_back(substitute(word, figures));
  }
  Words uuids;
  Words lanes;
  for (const v1::GrantDevice& device : grant.devices()) {
    uuids.push_back(device.uuid());
    lanes.push_back(cat(device.lane()));
  }
  command.environment = {
      {"GPUADMIT_GRANT_ID", grant.id()},     {"GPUADMIT_BYTES", figures.at("bytes")},
      {"GPUADMIT_MIB", figures.at("mib")},   {"GPUADMIT_FRACTION", figures.at("fraction")},
      {"GPUADMIT_LANE", figures.at("lane")}, {"GPUADMIT_LANES", join(lanes, ",")},
      {"GPUADMIT_DEVICES", join(uuids, ",")}};
  if (engine == nullptr) {
    if (arguments.engine.empty()) {
      limit_jax(rooms, command);
    }
    return launch;
  }
  GPUADMIT_TRY(set_knob(*engine, rooms, command));
  if (launch.ready_url.empty() && engine->port != 0) {
    launch.ready_url = health_url(*engine, command.arguments);
  }
  return launch;
}

}  // namespace gpuadmit::cli
