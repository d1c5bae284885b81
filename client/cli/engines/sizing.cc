#include "client/cli/engines/sizing.h"

#include <algorithm>

#include "core/base/check.h"

namespace gpuadmit::cli {
namespace {

using Place = Invocation::Place;
using Value = Invocation::Value;

void add_environment(const Invocation& call, os::Command& command) {
  for (const auto& [name, value] : call.engine->environment) {
    if (!call.value({name})) {
      command.environment[name] = value;
    }
  }
}

Error cannot_reach(const Invocation& call, SizeSetting kind, const std::string& name) {
  const std::string& engine = call.engine->name;
  if (const std::string launcher = dropping_environment(call.launcher); !launcher.empty()) {
    return failure(
        ErrorCode::kFailedPrecondition, name, " cannot be given to ", engine, " behind `", launcher,
        "`. Put `gpuadmit run`",
        launcher == "env" ? " after it, or use --enforce" : ", perhaps with --enforce, after it");
  }
  const bool is_file = !call.source.empty();
  return failure(
      ErrorCode::kFailedPrecondition, "a flag for ", engine,
      " cannot be added to a shell's script. Use --enforce",
      is_share(kind)
          ? cat(", or write ", name, is_file ? " \"$GPUADMIT_FRACTION\"" : " {fraction}", " in it")
          : "",
      is_file ? cat(", or give --engine ", engine, " if it passes its arguments on") : "",
      "; --engine none starts it as it is");
}

// By a flag, where a variable would not get there.
Status add_setting(const Invocation& call, SizeSetting kind, const Argv& names,
                   const std::string& value, os::Command& command) {
  auto name = names.begin();
  if (!is_flag(*name) && !dropping_environment(call.launcher).empty()) {
    name = std::ranges::find_if(names, is_flag);
    if (name == names.end() || call.place != Place::kCommand) {
      return cannot_reach(call, kind, names.front());
    }
  }
  if (!is_flag(*name)) {
    command.environment[*name] = value;
    return Done{};
  }
  if (call.place != Place::kCommand) {
    return cannot_reach(call, kind, *name);
  }
  const std::string& separator = call.engine->separator;
  if (!separator.empty() && std::ranges::count(call.arguments, separator) == 0) {
    command.arguments.push_back(separator);
  }
  command.arguments.insert(command.arguments.end(), {*name, value});
  return Done{};
}

}  // namespace

// Ranks that share a model agree on one budget, from the least free memory that any of them has.
std::vector<GrantedGpu> as_seen_by(const Invocation& call, std::vector<GrantedGpu> gpus) {
  if (call.engine != nullptr && call.engine->settings.contains(SizeSetting::kShareOfFree)) {
    const std::optional<Value> ranks = call.value(call.engine->tensor_parallel);
    if (ranks && parse_integer<std::size_t>(ranks->text) >= gpus.size()) {
      const Bytes least = std::ranges::min(gpus, {}, &GrantedGpu::free).free;
      std::ranges::for_each(gpus, [least](GrantedGpu& gpu) { gpu.free = least; });
    }
  }
  return gpus;
}

Status size_engine(const Invocation& call, const std::vector<GrantedGpu>& gpus,
                   os::Command& command) {
  add_environment(call, command);
  if (call.place == Place::kHidden) {
    return Done{};
  }
  for (const auto& [kind, names] : call.engine->settings) {
    const std::vector<Value> own = call.values(names);
    for (const Value& given : own) {
      if (given.text == "{fraction}") {
        return invalid("{fraction} is replaced only in the command; write \"$GPUADMIT_FRACTION\"");
      }
      if (!contains(given.text, "$")) {
        GPUADMIT_TRY(check_setting(kind, gpus, given.origin, given.text));
      }
    }
    if (own.empty()) {
      GPUADMIT_TRY(add_setting(call, kind, names, setting_value(kind, gpus), command));
    } else if (own.front().is_from_file && call.place == Place::kCommand) {
      // Some versions read the file only where its flag is spelt in one way.
      GPUADMIT_TRY(add_setting(call, kind, names, own.front().text, command));
    }
  }
  return Done{};
}

// JAX refuses to start when two spellings of its variable have a value.
void size_possible_engine(const Invocation& call, const std::vector<GrantedGpu>& gpus,
                          os::Command& command) {
  add_environment(call, command);
  for (const auto& [kind, names] : call.engine->settings) {
    const std::vector<Value> inherited = call.values(names);
    for (std::size_t i = 1; i < inherited.size(); ++i) {
      command.environment[inherited[i].origin] = "";
    }
    if (inherited.empty() || !check_setting(kind, gpus, "", inherited.front().text)) {
      command.environment[inherited.empty() ? names.front() : inherited.front().origin] =
          setting_value(kind, gpus);
    }
  }
}

std::string health_url(const Invocation& call) {
  if (call.engine == nullptr || call.engine->port == 0 || call.place == Place::kHidden ||
      (!call.is_certain && !call.source.empty())) {
    return "";
  }
  const auto setting = [&](const Argv& names, const std::string& otherwise) {
    return call.value(names).value_or(Value{.text = otherwise}).text;
  };
  std::string host = setting(call.engine->host_from, "0.0.0.0");
  host = host == "0.0.0.0" || host.empty() ? "127.0.0.1" : host == "::" ? "::1" : host;
  const std::string port = setting(call.engine->port_from, cat(call.engine->port));
  const std::string url = cat("http://", contains(host, ":") ? cat("[", host, "]") : host, ":",
                              port, setting(call.engine->prefix_from, ""), call.engine->ready_path);
  return !call.source.empty() && (port.empty() || contains(url, "$")) ? "" : url;
}

}  // namespace gpuadmit::cli
