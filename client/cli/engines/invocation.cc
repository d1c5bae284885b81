#include "client/cli/engines/invocation.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <filesystem>

#include "core/base/check.h"
#include "os/files.h"

namespace gpuadmit::cli {
namespace {

// A negative number is a value.
bool is_option(const std::string& word) {
  return word.size() > 1 && word[0] == '-' &&
         std::isdigit(static_cast<unsigned char>(word[1])) == 0;
}

// Engines take each key for a flag. A mapping's own keys override those that it merges in.
void add_keys(const YAML::Node& node, const std::string& file,
              std::map<std::string, Invocation::Value>& config, int& merges_left) {
  for (const auto& entry : node) {
    const YAML::Node merged =
        node.IsSequence() ? static_cast<const YAML::Node&>(entry) : entry.second;
    if ((node.IsSequence() || entry.first.Scalar() == "<<") && merges_left-- > 0) {
      add_keys(merged, file, config, merges_left);
    }
  }
  for (const auto& entry : node.IsMap() ? node : YAML::Node()) {
    const std::string key = entry.first.Scalar();
    const std::string flag = "--" + key;
    if (bool is_on = true;
        entry.second.IsNull() || (YAML::convert<bool>::decode(entry.second, is_on) && !is_on)) {
      config.erase(flag);
    } else {
      config[flag] = {cat(printable(file), ": ", printable(key)), entry.second.Scalar(), true};
    }
  }
}

}  // namespace

Status Invocation::read_config() {
  const std::optional<Value> named = value(engine->config);
  if (!named) {
    return Done{};
  }
  // A pipe's text would be gone when the engine came to read it.
  const std::string file = std::filesystem::path(directory) / named->text;
  if (std::error_code ignored; !std::filesystem::is_regular_file(file, ignored)) {
    return failure(ErrorCode::kNotFound, named->origin, " ", quote(file), " is not a file here");
  }
  GPUADMIT_ASSIGN(const std::string text, os::read_file(file));
  return parse_config(file, text);
}

Status Invocation::parse_config(const std::string& file, const std::string& yaml) {
  try {
    const YAML::Node root = YAML::Load(yaml);
    if (!root.IsMap() && !root.IsNull()) {
      return invalid(printable(file), ": must have lines like `port: 8000`");
    }
    int merges_left = 100;  // an alias can refer to itself
    add_keys(root, file, config, merges_left);
  } catch (const YAML::Exception& error) {
    return invalid(printable(file), ":", error.mark.line + 1,
                   ": is not valid YAML: ", printable(error.msg),
                   ". Correct it, or start the command unread with --engine none");
  }
  return Done{};
}

// Engines take underscores for dashes, and Python's take any start of a flag that is unambiguous.
// They refuse an ambiguous one themselves.
bool Invocation::spells(std::string given, const std::string& flag) const {
  std::string wanted = flag;
  std::ranges::replace(given, '_', '-');
  std::ranges::replace(wanted, '_', '-');
  return given == wanted ||
         (engine->abbreviates && given.size() > 2 && given.starts_with("--") &&
          wanted.starts_with(given) && std::ranges::count(engine->not_abbreviations, given) == 0);
}

std::vector<Invocation::Value> Invocation::values(const Argv& names) const {
  const auto is_named = [&](const std::string& given) {
    return std::ranges::any_of(names, [&](const std::string& name) { return spells(given, name); });
  };
  std::vector<Value> found;
  for (std::size_t i = arguments.size(); i-- > 0;) {
    const std::string& word = arguments[i];
    const std::size_t equals = word.find('=');
    if (word.size() > 2 && is_flag(word) && parse_integer<unsigned>(word.substr(2)) &&
        is_named(word.substr(0, 2))) {
      found.push_back({word.substr(0, 2), word.substr(2)});
    } else if (const std::string flag = word.substr(0, equals); is_flag(flag) && is_named(flag)) {
      const bool has_next = i + 1 < arguments.size() && !is_option(arguments[i + 1]);
      found.push_back({printable(flag), equals != std::string::npos ? word.substr(equals + 1)
                                        : has_next                  ? arguments[i + 1]
                                                                    : ""});
    }
  }
  const bool is_overridden = !found.empty();
  for (const auto& [flag, given] : config) {
    if (!is_overridden && is_named(flag)) {
      found.push_back(given);
    }
  }
  for (const std::string& name : names) {
    const std::string text =
        is_flag(name) ? ""
                      : assigned(launcher, name).value_or(os::environment_variable(name.c_str()));
    if (!text.empty()) {
      found.push_back({name, text});
    }
  }
  return found;
}

std::optional<Invocation::Value> Invocation::value(const Argv& names) const {
  const std::vector<Value> all = values(names);
  return all.empty() ? std::nullopt : std::optional(all.front());
}

std::optional<Invocation::Value> Invocation::any_of(const Argv& conditions) const {
  for (const std::string& condition : conditions) {
    const std::vector<std::string_view> parts = split(condition, "=");
    std::optional<Value> given = value({std::string(parts.at(0))});
    if (given && (parts.size() == 1
                      ? given->text != "auto"
                      : std::ranges::count(split(parts[1], "|"), lowercase(given->text)) > 0)) {
      return given;
    }
  }
  return std::nullopt;
}

}  // namespace gpuadmit::cli
