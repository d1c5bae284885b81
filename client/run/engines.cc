#include "client/run/engines.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "core/check.h"

namespace gpuadmit::cli {

const std::vector<Engine>& engines() {
  static const std::vector<Engine> table = {
      {.name = "vllm",
       .programs = {"vllm"},
       .modules = {"vllm"},
       .knob = Knob::kShareOfTotal,
       .flags = {"--gpu-memory-utilization", "--device-memory-utilization"},
       .bypasses = {"--kv-cache-memory-bytes", "--kv-cache-memory", "--num-gpu-blocks-override",
                    "--device-ids"},
       .gated = true,
       .port = 8000,
       .wants_ordinals = true},
      {.name = "sglang",
       .programs = {"sglang"},
       .modules = {"sglang"},
       .knob = Knob::kShareOfFree,
       .flags = {"--mem-fraction-static"},
       .gated = true,
       .port = 30000},
      {.name = "llama.cpp",
       .programs = {"llama-server", "llama-cli"},
       .knob = Knob::kMibToLeaveFree,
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
       .knob = Knob::kShareOfTotal,
       .variables = {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"}},
  };
  return table;
}

bool is_launcher(std::string_view program) {
  static const Words launchers = {"env",        "nice",    "nohup", "numactl", "taskset", "stdbuf",
                                  "time",       "timeout", "uv",    "uvx",     "pixi",    "poetry",
                                  "micromamba", "mamba",   "conda", "setsid",  "ionice",  "chrt"};
  return std::ranges::find(launchers, program) != launchers.end();
}

std::string base_name(const std::string& path) { return path.substr(path.rfind('/') + 1); }

namespace {

const Engine* engine_with(Words Engine::*names, std::string_view name) {
  const auto found = std::ranges::find_if(engines(), [&](const Engine& engine) {
    return std::ranges::find(engine.*names, name) != (engine.*names).end();
  });
  return found == engines().end() ? nullptr : &*found;
}

const Engine* recognise_after_python(Words::const_iterator word, Words::const_iterator end) {
  for (; word != end && word->starts_with('-') && *word != "-c"; ++word) {
    if (*word == "-m" && word + 1 != end) {
      return engine_with(&Engine::modules, word[1].substr(0, word[1].find('.')));
    }
    word += (*word == "-X" || *word == "-W") && word + 1 != end ? 1 : 0;
  }
  return word == end ? nullptr : engine_with(&Engine::programs, base_name(*word));
}

// SGLang's share covers weights and KV cache. Activations and CUDA graphs come on top.
Bytes static_part(Bytes granted) {
  return granted - std::max(granted / 5, std::min(2 * kGiB, granted / 2));
}

double largest_share(Knob knob, const std::vector<Room>& rooms) {
  double share = 1;
  for (const Room& room : rooms) {
    const bool of_free = knob == Knob::kShareOfFree;
    const auto part = static_cast<double>(of_free ? static_part(room.granted) : room.granted);
    const auto whole = static_cast<double>(std::max<Bytes>(1, of_free ? room.free : room.visible));
    share = std::min({share, part / whole, room.ceiling});
  }
  return share;
}

Bytes mib_to_leave(const Room& room) {
  return (saturating_sub(room.free, room.granted) + kMiB - 1) / kMiB;
}

// Rounded down to four places, or to as many more as it takes to stay above 0.
std::string format_share(double share) {
  constexpr double kRoundingNoise = 1e-9;
  std::size_t places = 4;
  double scaled = share * 1e4;
  for (; scaled < 1 && places < 15; ++places) {
    scaled *= 10;
  }
  std::string digits = cat(static_cast<Bytes>(scaled + kRoundingNoise));
  if (digits.size() > places) {
    return "1";
  }
  digits.insert(0, places - digits.size(), '0');
  return "0." + digits.substr(0, digits.find_last_not_of('0') + 1);
}

// llama.cpp takes one figure for all GPUs, or one for each.
bool leaves_enough(const std::vector<Room>& rooms, const std::string& value) {
  const std::vector<std::string_view> figures = split(value, ",/");
  for (std::size_t i = 0; i < rooms.size(); ++i) {
    const std::size_t own = figures.size() == 1 ? 0 : i;
    if (own >= figures.size() || parse_integer<Bytes>(figures[own]) < mib_to_leave(rooms[i])) {
      return false;
    }
  }
  return true;
}

}  // namespace

const Engine* engine_named(std::string_view name) {
  const auto found = std::ranges::find(engines(), name, &Engine::name);
  return found == engines().end() ? nullptr : &*found;
}

const Engine* recognise(const Words& command) {
  for (auto word = command.begin(); word != command.end() && !word->ends_with(".py"); ++word) {
    const std::string program = base_name(*word);
    const bool is_first = word == command.begin();
    // In `conda run -n vllm python ...` the engine's name is only an option's value.
    const bool may_be_value = !is_first && word[-1].starts_with('-') && word[-1] != "--" &&
                              (word + 1 == command.end() || word[1] != "serve");
    if (program.starts_with("python") && word->find('=') == std::string::npos) {
      return recognise_after_python(word + 1, command.end());
    }
    const Engine* engine = engine_with(&Engine::programs, program);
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

std::string knob_value(Knob knob, const std::vector<Room>& rooms) {
  if (knob != Knob::kMibToLeaveFree) {
    return format_share(largest_share(knob, rooms));
  }
  Words figures;
  for (const Room& room : rooms) {
    figures.push_back(cat(mib_to_leave(room)));
  }
  return join(figures, ",");
}

Status check_knob(Knob knob, const std::vector<Room>& rooms, const std::string& origin,
                  const std::string& value) {
  const bool leaves_free = knob == Knob::kMibToLeaveFree;
  if (leaves_free) {
    if (leaves_enough(rooms, value)) {
      return Done{};
    }
  } else {
    char* end = nullptr;
    const double share = std::strtod(value.c_str(), &end);
    if (value.empty() || *end != '\0' || std::isnan(share) || share <= 0) {
      return invalid(origin, " ", quote(value), " is not a fraction above 0");
    }
    if (share <= largest_share(knob, rooms)) {
      return Done{};
    }
  }
  return invalid(origin, " ", printable(value), " would exceed the grant of ",
                 format_size(rooms.front().granted), "; the ", leaves_free ? "smallest" : "largest",
                 " value allowed is ", knob_value(knob, rooms), ". Leave it out, or raise --mem");
}

}  // namespace gpuadmit::cli
