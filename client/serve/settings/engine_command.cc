#include "client/serve/settings/engine_command.h"

#include <algorithm>

#include "client/cli/engines/recognise.h"
#include "core/base/check.h"

namespace gpuadmit::serve {
namespace {

using cli::Invocation;

// Adds flags where they will reach the engine, and otherwise says so.
class Completion {
 public:
  Completion(const Invocation& call, Start& start, Argv& warnings)
      : call_(call), start_(start), warnings_(warnings) {}

  void add_unless_given(const Argv& names, const Argv& values) {
    const auto flag = std::ranges::find_if(names, cli::is_flag);
    if (flag == names.end() || call_.value(names)) {
      return;
    }
    if (call_.place != Invocation::Place::kCommand) {
      warnings_.push_back(cat(*flag, " cannot be added to a script. Give ", call_.engine->name,
                              " `", *flag, values.empty() ? "" : " ", join(values, " "),
                              "` there"));
      return;
    }
    start_.add_command(*flag);
    start_.mutable_command()->Add(values.begin(), values.end());
  }

  Status keep_on_loopback() {
    const auto host = call_.value(call_.engine->host_from);
    if (host && host->text != "127.0.0.1" && host->text != "localhost" &&
        !cli::contains(host->text, "$")) {
      return invalid("command: ", host->origin, " is ", quote(host->text),
                     ", and an engine must listen on 127.0.0.1 alone. Leave it out");
    }
    add_unless_given(call_.engine->host_from, {"127.0.0.1"});
    return Done{};
  }

  void let_sleep() {
    start_.set_sleep_path(call_.engine->sleep_path);
    start_.set_wake_path(call_.engine->wake_path);
    start_.set_asleep_path(call_.engine->asleep_path);
    for (const std::string& need : call_.engine->sleep_needs) {
      if (cli::is_flag(need)) {
        add_unless_given({need}, {});
      } else {
        start_.add_environment(need);
      }
    }
  }

 private:
  const Invocation& call_;
  Start& start_;
  Argv& warnings_;
};

Result<Invocation> engine_of(const cli::EngineTable& engines, const Start& start) {
  const Argv command = arguments_to_examine(start).argv;
  Invocation call;
  if (!start.engine().empty()) {
    const auto engine = engines.named(start.engine());
    if (!engine) {
      return invalid(engine.error().message.substr(2));  // the key is the flag without its dashes
    }
    call = *engine == nullptr ? call : cli::invocation_of(**engine, command);
  } else if (const auto calls = cli::recognise(engines, command).calls; !calls.empty()) {
    call = calls.front();
  }
  if (call.engine == nullptr || call.place == Invocation::Place::kHidden) {
    return Invocation();
  }
  std::ignore = call.read_config();  // the check of the whole command reports what is wrong there
  return call;
}

}  // namespace

Status complete_command(const cli::EngineTable& engines, bool sleeps, ModelSettings& model,
                        Argv& warnings) {
  Start& start = model.start;
  const auto has_port = [](const std::string& word) {
    return cli::substitute(word, {{"port", ""}}) != word;
  };
  if (std::ranges::none_of(start.command(), has_port) &&
      std::ranges::none_of(start.environment(), has_port)) {
    return invalid("command: needs {port}, as in \"--port\", \"{port}\", or in env, as in ",
                   "OLLAMA_HOST = \"127.0.0.1:{port}\"");
  }
  GPUADMIT_ASSIGN(const Invocation call, engine_of(engines, start));
  const cli::Engine unknown{.name = "this command"};
  const cli::Engine& engine = call.engine != nullptr ? *call.engine : unknown;
  if (sleeps && (engine.sleep_path.empty() || engine.wake_path.empty())) {
    return invalid("sleep: no routes are known by which ", engine.name, " sleeps and wakes",
                   call.engine == nullptr ? "; name its engine, as in engine = \"vllm\"" : "");
  }
  if (call.engine != nullptr) {
    Completion completion(call, start, warnings);
    GPUADMIT_TRY(completion.keep_on_loopback());
    Argv names = {model.name};
    names.insert(names.end(), model.aliases.begin(), model.aliases.end());
    completion.add_unless_given(engine.names_from, names);
    if (sleeps) {
      completion.let_sleep();
    }
    start.set_prefix(call.value(engine.prefix_from).value_or(Invocation::Value()).text);
  }
  if (start.ready_path().empty()) {
    start.set_ready_path(start.prefix() + engine.ready_path);
  }
  return Done{};
}

cli::Arguments arguments_of(const Start& start) {
  cli::Arguments arguments;
  for (const std::string& word : start.command()) {
    arguments.argv.push_back(cli::substitute(word, {{"port", cat(start.port())}}));
  }
  arguments.engine = start.engine();
  arguments.enforce = start.has_enforce() ? std::optional(start.enforce()) : std::nullopt;
  arguments.request = {
      .bytes = start.bytes(),
      .max_bytes = start.has_max_bytes() ? std::optional(start.max_bytes()) : std::nullopt,
      .devices = {start.devices().begin(), start.devices().end()},
      .gpu_count = start.gpu_count(),
      .priority = start.priority(),
      .label = start.label(),
      .processes = start.processes()};
  return arguments;
}

cli::Arguments arguments_to_examine(Start start) {
  start.set_port(1);
  cli::Arguments arguments = arguments_of(start);
  Argv launcher = {"env"};
  // CUDA_VISIBLE_DEVICES only narrows the keeper's choice of GPUs, as it does for `gpuadmit run`.
  std::ranges::copy_if(start.environment(), std::back_inserter(launcher), [](const auto& entry) {
    return !entry.starts_with("CUDA_VISIBLE_DEVICES=");
  });
  if (launcher.size() > 1) {
    arguments.argv.insert(arguments.argv.begin(), launcher.begin(), launcher.end());
  }
  return arguments;
}

}  // namespace gpuadmit::serve
