// An engine as one command starts it, and the settings that it will see.
#pragma once

#include "client/cli/engines/table.h"

namespace gpuadmit::cli {

struct Invocation {
  // Where the engine's own words stand.
  enum class Place {
    kCommand,  // so that a flag can be added at the end
    kScript,   // in a shell's script
    kHidden,   // it is only imported by a Python program, or is the name of an image
  };
  struct Value {
    std::string origin;  // "--port", or "c.yaml: port"
    std::string text;
    bool is_from_file = false;
  };

  const Engine* engine = nullptr;
  Place place = Place::kCommand;
  Argv launcher;           // the words before the engine's, and a script's earlier assignments
  Argv arguments;          // and those after its name
  std::string source;      // the file or the image in which it stands, if any
  std::string directory;   // in which it starts, relative to ours
  bool is_certain = true;  // not where a script may skip it, or add flags that are unknown
  bool is_literal = true;  // not where a file's variables may have other values than we think
  std::map<std::string, Value> config;  // by flag

  // Reads the YAML file that one of the arguments names. kNotFound where it cannot be seen here.
  Status read_config();
  Status parse_config(const std::string& file, const std::string& yaml);

  // All that are given for these flags and variables, by falling precedence.
  [[nodiscard]] std::vector<Value> values(const Argv& names) const;
  [[nodiscard]] std::optional<Value> value(const Argv& names) const;
  // The first that holds of conditions like "--flag", "VARIABLE" and "--flag=this|that".
  [[nodiscard]] std::optional<Value> any_of(const Argv& conditions) const;

 private:
  [[nodiscard]] bool spells(std::string given, const std::string& flag) const;
};

}  // namespace gpuadmit::cli
