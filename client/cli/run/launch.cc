#include "client/cli/run/launch.h"

#include <algorithm>
#include <map>

#include "client/cli/layout.h"
#include "core/base/check.h"

namespace gpuadmit::cli {
namespace {

Status apply_setting(const Engine& engine, const std::vector<GrantedGpu>& gpus,
                     os::Command& command) {
  bool is_set = false;
  for (const Argv* names : {&engine.flags, &engine.variables}) {
    for (const std::string& name : *names) {
      for (const std::string& value : settings_of(command.arguments, name)) {
        is_set = true;
        if (value.find("GPUADMIT_FRACTION") == std::string::npos) {
          GPUADMIT_TRY(check_setting(engine.size_setting, gpus, name, value));
        }
      }
    }
  }
  if (is_set) {
    return Done{};
  }
  const std::string value = setting_value(engine.size_setting, gpus);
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
void limit_jax(const std::vector<GrantedGpu>& gpus, os::Command& command) {
  const Engine& jax = *engine_named("jax");
  if (!apply_setting(jax, gpus, command)) {
    for (const std::string& variable : jax.variables) {
      command.environment[variable] = "";
    }
    command.environment[jax.variables.front()] = setting_value(jax.size_setting, gpus);
  }
}

std::string health_url(const Engine& engine, const Argv& command) {
  const auto setting = [&](const char* flag, const std::string& variable,
                           const std::string& otherwise) {
    Argv values = settings_of(command, flag);
    values = values.empty() && !variable.empty() ? settings_of(command, variable) : values;
    return values.empty() ? otherwise : values.back();
  };
  std::string host = setting("--host", engine.host_variable, "0.0.0.0");
  host = host == "0.0.0.0" ? "127.0.0.1" : host == "::" ? "::1" : host;
  return cat("http://", host.find(':') == std::string::npos ? host : cat("[", host, "]"), ":",
             setting("--port", engine.port_variable, cat(engine.port)), "/health");
}

}  // namespace

std::string default_label(const Argv& command) {
  constexpr std::size_t kLongest = 48;
  // An option, an assignment, a URL or a shell's script may contain a secret.
  const auto is_plain = [](const std::string& word) {
    return !word.starts_with('-') && word.find_first_of("=: ") == std::string::npos;
  };
  auto name = command.begin();
  if (is_launcher(base_name(*name)) ||
      is_one_of(*name, {"sh", "bash", "torchrun", "accelerate", "deepspeed"})) {
    const auto script = std::ranges::find_if(command, [&](const std::string& word) {
      return is_plain(word) && (is_python(word) || word.ends_with(".py") || word.ends_with(".sh"));
    });
    name = script == command.end() ? name : script;
  }
  if (const auto target = python_target(name + 1, command.end());
      is_python(*name) && !name->ends_with(".py") && target != command.end()) {
    name = target;
  }
  std::string label = fit(base_name(*name), kLongest);
  for (auto word = name + 1; word != command.end() && word - name < 3 && is_plain(*word) &&
                             label.size() + word->size() <= kLongest;
       ++word) {
    label += " " + printable(*word);
  }
  return label;
}

Result<Launch> plan(const Arguments& arguments, const Engine* engine, const v1::Grant& grant,
                    const std::vector<GrantedGpu>& gpus) {
  const bool of_free = engine != nullptr && engine->size_setting == SizeSetting::kShareOfFree;
  const std::map<std::string, std::string> figures = {
      {"bytes", cat(grant.bytes())},
      {"mib", cat(grant.bytes() / kMiB)},
      {"fraction",
       setting_value(of_free ? SizeSetting::kShareOfFree : SizeSetting::kShareOfTotal, gpus)},
      {"lane", cat(grant.devices(0).lane())}};
  Launch launch{.ready_url = substitute(arguments.ready_url, figures)};
  os::Command& command = launch.command;
  for (const std::string& word : arguments.argv) {
    command.arguments.push_back(substitute(word, figures));
  }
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
  if (engine == nullptr) {
    if (arguments.engine.empty()) {
      limit_jax(gpus, command);
    }
    return launch;
  }
  GPUADMIT_TRY(apply_setting(*engine, gpus, command));
  if (launch.ready_url.empty() && engine->port != 0) {
    launch.ready_url = health_url(*engine, command.arguments);
  }
  return launch;
}

}  // namespace gpuadmit::cli
