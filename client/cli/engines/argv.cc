#include "client/cli/engines/argv.h"

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>

#include "core/base/text.h"

namespace gpuadmit::cli {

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

bool is_shell(const std::string& word) { return is_one_of(word, {"sh", "bash", "dash", "zsh"}); }

bool is_python(const std::string& word) {
  return base_name(word).starts_with("python") && word.find('=') == std::string::npos;
}

Argv::const_iterator python_target(Argv::const_iterator word, Argv::const_iterator end) {
  for (; word != end && word->starts_with('-'); ++word) {
    if (*word == "-" || (!word->starts_with("--") && word->ends_with('c'))) {
      return end;
    }
    word += (*word == "-X" || *word == "-W") && word + 1 != end ? 1 : 0;
  }
  return word;
}

Argv words_of(std::string_view script) {
  Argv words;
  for (const std::string_view line : split(script, "\r\n")) {
    for (const std::string_view word : split(line, " \t;&|()\"'`\\")) {
      if (word.starts_with('#')) {
        break;
      }
      words.emplace_back(word);
    }
  }
  return words;
}

std::optional<Argv> script_of(const Argv& command) {
  const auto option = std::ranges::find_if(command, [](const std::string& word) {
    return word.starts_with('-') && !word.starts_with("--") && word.ends_with('c');
  });
  if (!is_shell(command.front()) || command.end() - option < 2) {
    return std::nullopt;
  }
  return words_of(option[1]);
}

Argv shell_words(const Argv& command) {
  const bool launches =
      is_launcher(base_name(command.front())) || is_one_of(command.front(), {"sudo", "doas"});
  return script_of(command).value_or(launches ? command : Argv{command.front()});
}

std::optional<std::string> assigned(const Argv& words, const std::string& variable) {
  std::optional<std::string> value;
  for (const std::string& word : words) {
    if (word.starts_with(variable + "=")) {
      value = word.substr(variable.size() + 1);
    }
  }
  return value;
}

std::string dropping_environment(const Argv& words) {
  for (auto word = words.begin(); word != words.end(); ++word) {
    const auto has = [&](const Argv& options) {
      return std::find_first_of(word + 1, words.end(), options.begin(), options.end()) !=
             words.end();
    };
    if ((is_one_of(*word, {"sudo", "doas"}) && !has({"-E", "--preserve-env"})) ||
        (is_one_of(*word, {"env"}) && has({"-", "-i", "--ignore-environment"})) ||
        (is_one_of(*word, {"su", "runuser"}) && has({"-", "-l", "--login"})) ||
        is_one_of(*word, {"ssh", "systemd-run", "tmux", "docker", "podman"})) {
      return base_name(*word);
    }
  }
  return "";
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
