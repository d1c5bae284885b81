#include "client/cli/engines/recognise.h"

#include <algorithm>
#include <filesystem>
#include <span>

#include "core/base/text.h"
#include "os/files.h"
#include "os/spawn.h"

namespace gpuadmit::cli {
namespace {

using Place = Invocation::Place;
using Engines = std::span<const Engine>;
using Word = Argv::const_iterator;

bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

// Empty for what is no small, regular file.
std::string text_of(const std::string& path) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) {
    return "";
  }
  const Result<std::string> text = os::read_file(path, 256 * kKiB);
  return text ? *text : "";
}

// Without a folder, or a version as in `uvx vllm@0.9`. Empty for an assignment.
std::string program_of(const std::string& word) {
  const std::string name = word.substr(0, word.find("=="));
  return contains(name, "=") ? "" : base_name(name).substr(0, base_name(name).find('@'));
}

// The module that this word has Python run: after -m, -um or --module, or in -mNAME.
std::string module_at(const Argv& words, Word word) {
  const auto ends_in_m = [](const std::string& option, std::size_t length) {
    return option.starts_with('-') && option.find_first_not_of("bBdEiIOPqsSuv", 1) == length - 1 &&
           option[length - 1] == 'm';
  };
  if (word != words.begin() && (word[-1] == "--module" || ends_in_m(word[-1], word[-1].size()))) {
    return *word;
  }
  const std::size_t start = word->find('m') + 1;
  return start > 0 && ends_in_m(*word, start) ? word->substr(start) : "";
}

bool is_in_package(const std::string& module, const Argv& packages) {
  return std::ranges::any_of(packages, [&](const std::string& package) {
    return cat(module, ".").starts_with(package + ".");
  });
}

// One pass over some words, which remembers what came before each.
class Scan {
 public:
  Scan(Engines engines, const Argv& words) : engines_(engines), words_(words) {}

  std::optional<Invocation> find(Place place) {
    for (auto word = words_.begin(); word != words_.end(); ++word) {
      for (const Engine& engine : engines_) {
        if (starts(engine, word)) {
          return Invocation{&engine, place, "", {words_.begin(), word}, {word + 1, words_.end()}};
        }
      }
      if (std::optional<Invocation> inside = is_script(word) ? in_script(word) : std::nullopt) {
        return inside;
      }
      if (is_python(*word) && !word->ends_with(".py")) {
        target_ = python_target(word + 1, words_.end());
        after_script_ = false;
      }
      after_script_ = after_script_ || word->ends_with(".py");
    }
    return std::nullopt;
  }

 private:
  // Such as "vllm serve", wherever it stands.
  [[nodiscard]] bool is_any(const Argv& phrases, Word word) const {
    return std::ranges::any_of(phrases, [&](const std::string& phrase) {
      const std::vector<std::string_view> wanted = split(phrase, " ");
      return std::ssize(wanted) <= words_.end() - word && program_of(*word) == wanted[0] &&
             std::equal(wanted.begin() + 1, wanted.end(), word + 1) &&
             !(wanted.size() == 1 && after_script_ && is_value(word));
    });
  }

  [[nodiscard]] bool is_value(Word word) const {
    return word != words_.begin() && is_flag(word[-1]) && word[-1] != "--";
  }

  // Elsewhere a bare name may be that of a package, a folder or an environment.
  [[nodiscard]] bool is_surely_run(Word word) const {
    return word == words_.begin() || word == target_ ||
           (!after_script_ && !target_ &&
            (contains(*word, "bin/") || (is_launcher(base_name(words_[0])) && !is_value(word))));
  }

  [[nodiscard]] bool is_script_of(const Engine& engine, const std::string& path) const {
    const std::string whole = lowercase(os::absolute(path));
    const std::string text = engine.script_has.empty() ? "" : text_of(path);
    return std::ranges::any_of(engine.scripts,
                               [&](const auto& end) { return whole.ends_with(lowercase(end)); }) ||
           std::ranges::any_of(engine.script_has,
                               [&](const auto& it) { return contains(text, it); });
  }

  [[nodiscard]] bool starts(const Engine& engine, Word word) const {
    if (const std::string module = after_script_ ? "" : module_at(words_, word);
        is_in_package(module, engine.modules)) {
      return (contains(module, ".") || word == target_) && !is_in_package(module, engine.clients);
    }
    if (word->ends_with(".py")) {
      return !after_script_ && is_script_of(engine, *word);
    }
    return !is_any(engine.clients, word) &&
           (is_any(engine.commands, word) ||
            (is_any(engine.programs, word) && is_surely_run(word)));
  }

  // What follows a shell's -c, or other text that begins as a command does.
  [[nodiscard]] bool is_script(Word word) const {
    const Argv inner = words_of(*word);
    if (word == words_.begin() || inner.size() < (is_value(word) ? 1U : 2U) || inner[0] == *word ||
        after_script_ || target_ == words_.end()) {
      return false;
    }
    const std::string first = base_name(inner[0]);
    return (is_value(word) && (word[-1].ends_with('c') || word[-1] == "--command")) ||
           is_launcher(first) || is_python(first) || first == "cd" || first == "exec" ||
           std::ranges::any_of(engines_, [&](const Engine& engine) {
             return Scan(engines_, inner).starts(engine, inner.begin());
           });
  }

  [[nodiscard]] std::optional<Invocation> in_script(Word word) const {
    const Argv inner = words_of(*word);
    std::optional<Invocation> found = Scan(engines_, inner).find(Place::kScript);
    if (found) {
      found->launcher.insert(found->launcher.begin(), words_.begin(), word);
    }
    return found;
  }

  Engines engines_;
  const Argv& words_;
  std::optional<Word> target_;  // what the last Python runs; the end, for its -c
  bool after_script_ = false;   // the words are a Python script's own arguments
};

bool imports(const std::string& code, const Engine& engine) {
  return std::ranges::any_of(split(code, "\r\n;"), [&](std::string_view line) {
    const std::vector<std::string_view> words = split(line, " \t,");
    return words.size() > 1 && (words[0] == "import" || words[0] == "from") &&
           is_in_package(std::string(words[1]), engine.modules);
  });
}

bool is_shell_script(const std::string& path, const std::string& text) {
  const Argv first = words_of(text.substr(2, text.find('\n') - 2));
  return path.ends_with(".sh") ||
         (text.starts_with("#!") && std::ranges::any_of(first, [](const std::string& word) {
            return is_one_of(word, {"sh", "bash", "dash", "zsh"});
          }));
}

// In what one of the command's words names or holds.
std::optional<Invocation> find_behind(Engines engines, const Argv& command, Word word) {
  const bool is_program = word == command.begin();
  const bool may_be_script = is_program || word->ends_with(".sh") || word->ends_with(".py");
  const std::string text =
      !may_be_script ? "" : text_of(is_program ? os::find_program(*word) : *word);
  if (text.size() > 2 && is_shell_script(*word, text)) {
    const Argv words = words_of(text);
    std::optional<Invocation> found = Scan(engines, words).find(Place::kFile);
    if (found) {
      found->place = Place::kFile;
      found->source = *word;
      found->arguments.insert(found->arguments.end(), word + 1, command.end());
    }
    return found;
  }
  const bool is_code = !is_program && word[-1] == "-c";
  const bool is_image = (word->ends_with(".sif") || contains(*word, "://")) &&
                        std::find(command.begin(), word, "run") != word;
  for (const Engine& engine : engines) {
    if (is_one_of(*word, engine.programs)) {
      continue;  // one of its clients
    }
    if (const std::string& code = is_code ? *word : text;
        (imports(code, engine) && !contains(code, "GPUADMIT_") && !contains(code, "gpuadmit")) ||
        (is_image && !engine.any_command && contains(lowercase(*word), engine.name))) {
      return Invocation{&engine,
                        Place::kHidden,
                        is_code ? "the code after -c" : *word,
                        {command.begin(), word},
                        {word + 1, command.end()}};
    }
  }
  return std::nullopt;
}

}  // namespace

Invocation recognise(const EngineTable& table, const Argv& command) {
  std::optional<Invocation> found = Scan(table.engines, command).find(Place::kCommand);
  const Argv words = script_of(command).value_or(command);
  for (auto word = words.begin(); !found && word != words.end(); ++word) {
    found = find_behind(table.engines, words, word);
  }
  return found.value_or(Invocation{.launcher = shell_words(command)});
}

Invocation invocation_of(const Engine& engine, const Argv& command) {
  const std::optional<Argv> script = script_of(command);
  return Scan({&engine, 1}, command)
      .find(Place::kCommand)
      .value_or(Invocation{&engine, script ? Place::kScript : Place::kCommand, "",
                           shell_words(command), script.value_or(command)});
}

}  // namespace gpuadmit::cli
