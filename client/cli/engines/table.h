// The engines that `gpuadmit run` and `serve` know: those of config/engines.toml, and the admin's.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "client/cli/engines/argv.h"
#include "client/cli/engines/size_setting.h"
#include "core/base/toml_reader.h"

namespace gpuadmit::cli {

// The members are the file's keys, which docs/engines.md describes.
struct Engine {
  struct Warning {
    Argv when;
    std::string say;
    bool even_if_enforced = false;
  };

  std::string name;
  Argv commands, programs, modules, scripts, script_has, clients;
  bool any_command = false;

  bool abbreviates = false;
  Argv not_abbreviations, config;
  std::string separator;

  std::map<SizeSetting, Argv> settings;  // each one's spellings; the first is ours
  double ceiling_if_enforced = 1;
  std::map<std::string, std::string> environment;
  Argv fixed_part, bypasses, pins;
  Argv tensor_parallel, pipeline_parallel, data_parallel, needs_fewer_gpus;
  std::vector<Warning> warnings;

  std::uint32_t port = 0;  // of its ready_path. One that has none is not gated.
  std::string ready_path = "/health";
  Argv port_from, host_from, prefix_from;
  bool wants_ordinals = false;

  std::string sleep_path, wake_path, asleep_path;
  Argv sleep_needs, private_paths, names_from;
};

struct EngineTable {
  std::vector<Engine> engines;
  std::string file;  // the admin's, or empty

  // Null for "none". "llama" will do for "llama.cpp".
  [[nodiscard]] Result<const Engine*> named(std::string_view name) const;
};

// With the file that GPUADMIT_ENGINES names, or else the default one if it exists.
Result<EngineTable> load_engines();
Status add_engines(EngineTable& table, const std::string& file, std::string_view text);
// A route, such as "/sleep?level=1".
std::optional<std::string> read_path(const core::TomlTable& table, std::string_view key);
// The text of config/engines.toml.
std::string_view shipped_engines();

}  // namespace gpuadmit::cli
