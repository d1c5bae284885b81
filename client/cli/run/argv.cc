#include "client/cli/run/argv.h"

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>

#include "core/base/text.h"
#include "os/files.h"

namespace gpuadmit::cli {
namespace {

// Each value that the command gives a flag, as "--flag value" or "--flag=value". Engines take
// underscores for dashes.
Argv values_of(const Argv& command, std::string_view flag) {
  Argv values;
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

}  // namespace

bool is_launcher(std::string_view program) {
  static const Argv launchers = {"env",        "nice",    "nohup", "numactl", "taskset", "stdbuf",
                                 "time",       "timeout", "uv",    "uvx",     "pixi",    "poetry",
                                 "micromamba", "mamba",   "conda", "setsid",  "ionice",  "chrt"};
  return std::ranges::find(launchers, program) != launchers.end();
}

std::string base_name(const std::string& path) { return path.substr(path.rfind('/') + 1); }

bool is_one_of(const std::string& path, const Argv& programs) {
  return std::ranges::find(programs, base_name(path)) != programs.end();
}

bool is_python(const std::string& word) {
  return base_name(word).starts_with("python") && word.find('=') == std::string::npos;
}

Argv::const_iterator python_target(Argv::const_iterator word, Argv::const_iterator end) {
  for (; word != end && word->starts_with('-'); ++word) {
    if (*word == "-c" || *word == "-") {
      return end;
    }
    word += (*word == "-X" || *word == "-W") && word + 1 != end ? 1 : 0;
  }
  return word;
}

std::optional<Argv> script_of(const Argv& command) {
  const auto option = std::ranges::find_if(command, [](const std::string& word) {
    return word.starts_with('-') && !word.starts_with("--") && word.ends_with('c');
  });
  if (!is_one_of(command.front(), {"sh", "bash", "dash", "zsh"}) || command.end() - option < 2) {
    return std::nullopt;
  }
  const std::vector<std::string_view> words = split(option[1], " \t\n;&|()\"'");
  return Argv(words.begin(), words.end());
}

Argv shell_words(const Argv& command) {
  const bool launches =
      is_launcher(base_name(command.front())) || is_one_of(command.front(), {"sudo", "doas"});
  return script_of(command).value_or(launches ? command : Argv{command.front()});
}

std::optional<std::string> assigned(const Argv& command, const std::string& variable) {
  std::optional<std::string> value;
  for (const std::string& word : shell_words(command)) {
    if (word.starts_with(variable + "=")) {
      value = word.substr(variable.size() + 1);
    }
  }
  return value;
}

Argv settings_of(const Argv& command, const std::string& name) {
  if (name.starts_with('-')) {
    return values_of(script_of(command).value_or(command), name);
  }
  const std::string value =
      assigned(command, name).value_or(os::environment_variable(name.c_str()));
  return value.empty() ? Argv() : Argv{value};
}

std::string shell_quoted(const std::string& word) {
  constexpr std::string_view kPlain =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,:/@%";
  if (!word.empty() && word.find_first_not_of(kPlain) == std::string::npos) {
    return word;
  }
  return cat("'", boost::replace_all_copy(word, "'", R"('\'')"), "'");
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

}  // namespace gpuadmit::cli
