#include "client/cli/run/engines.h"

#include <algorithm>

#include "core/base/check.h"

namespace gpuadmit::cli {

const std::vector<Engine>& engines() {
  static const std::vector<Engine> table = {
      {.name = "vllm",
       .programs = {"vllm"},
       .modules = {"vllm"},
       .clients = {"chat", "complete", "collect-env", "bench serve"},
       .size_setting = SizeSetting::kShareOfTotal,
       .flags = {"--gpu-memory-utilization", "--device-memory-utilization"},
       .bypasses = {"--kv-cache-memory-bytes", "--kv-cache-memory", "--num-gpu-blocks-override",
                    "--device-ids"},
       .gated = true,
       .port = 8000,
       .wants_ordinals = true},
      {.name = "sglang",
       .programs = {"sglang"},
       .modules = {"sglang"},
       .size_setting = SizeSetting::kShareOfFree,
       .flags = {"--mem-fraction-static"},
       .gated = true,
       .port = 30000},
      {.name = "llama.cpp",
       .programs = {"llama-server", "llama-cli"},
       .size_setting = SizeSetting::kMibToLeaveFree,
       .flags = {"--fit-target", "-fitt"},
       .variables = {"LLAMA_ARG_FIT_TARGET"},
       .bypasses = {"--fit=off|disabled|false|0", "-fit=off|disabled|false|0",
                    "LLAMA_ARG_FIT=off|disabled|false|0"},
       .pins = {"-ngl", "--gpu-layers", "--n-gpu-layers", "LLAMA_ARG_N_GPU_LAYERS", "-ts",
                "--tensor-split", "-ot", "--override-tensor"},
       .gated = true,
       .port = 8080,
       .port_variable = "LLAMA_ARG_PORT",
       .host_variable = "LLAMA_ARG_HOST"},
      {.name = "jax",
       .size_setting = SizeSetting::kShareOfTotal,
       .variables = {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"}},
  };
  return table;
}

namespace {

const Engine* engine_with(Argv Engine::*names, std::string_view name) {
  const auto found = std::ranges::find_if(engines(), [&](const Engine& engine) {
    return std::ranges::find(engine.*names, name) != (engine.*names).end();
  });
  return found == engines().end() ? nullptr : &*found;
}

const Engine* engine_started_by(Argv::const_iterator program, Argv::const_iterator end) {
  const Engine* engine = engine_with(&Engine::programs, base_name(*program));
  const auto is_subcommand = [&](const std::string& client) {
    return cat(join({program + 1, end}, " "), " ").starts_with(client + " ");
  };
  return engine != nullptr && std::ranges::any_of(engine->clients, is_subcommand) ? nullptr
                                                                                  : engine;
}

const Engine* recognise_after_python(Argv::const_iterator word, Argv::const_iterator end) {
  word = python_target(word, end);
  if (word != end && word[-1] == "-m") {
    return engine_with(&Engine::modules, word->substr(0, word->find('.')));
  }
  return word == end ? nullptr : engine_started_by(word, end);
}

}  // namespace

const Engine* engine_named(std::string_view name) {
  const auto found = std::ranges::find(engines(), name, &Engine::name);
  return found == engines().end() ? nullptr : &*found;
}

const Engine* recognise(const Argv& command) {
  for (auto word = command.begin(); word != command.end() && !word->ends_with(".py"); ++word) {
    const std::string program = base_name(*word);
    const bool is_first = word == command.begin();
    // In `conda run -n vllm python ...` the engine's name is only an option's value.
    const bool may_be_value = !is_first && word[-1].starts_with('-') && word[-1] != "--" &&
                              (word + 1 == command.end() || word[1] != "serve");
    if (is_python(*word)) {
      return recognise_after_python(word + 1, command.end());
    }
    const Engine* engine = engine_started_by(word, command.end());
    if (engine != nullptr && word->find('=') == std::string::npos &&
        (!may_be_value || program != engine->name)) {
      return engine;
    }
    if (is_first && !is_launcher(program)) {
      break;
    }
  }
  return nullptr;
}

std::string engine_names() {
  std::string names;
  for (const Engine& engine : engines()) {
    names += engine.name + ", ";
  }
  return names + "or none";
}

Result<std::string> parse_engine_name(std::string_view text) {
  const std::string name = lowercase(text);
  for (const Engine& engine : engines()) {
    if (!name.empty() && (engine.name == name || engine.name.starts_with(name + "."))) {
      return engine.name;
    }
  }
  if (name == "none") {
    return name;
  }
  return invalid(quote(text), " is not ", engine_names());
}

}  // namespace gpuadmit::cli
