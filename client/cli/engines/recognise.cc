#include "client/cli/engines/recognise.h"

#include <algorithm>
#include <filesystem>
#include <set>
#include <span>

#include "client/cli/engines/shell.h"
#include "client/cli/engines/signs.h"
#include "core/base/text.h"
#include "os/files.h"

namespace gpuadmit::cli {
namespace {

using Place = Invocation::Place;

constexpr int kDeepest = 4;
constexpr std::size_t kMostFiles = 2000;

// Their arguments may name an engine, and never start it.
bool only_mentions(const std::string& program) {
  return is_one_of(program,
                   {"echo", "printf", "cat",  "grep",  "pgrep", "pkill", "killall", "ls",   "cp",
                    "mv",   "rm",     "ln",   "chmod", "mkdir", "test",  "[",       "[[",   "which",
                    "type", "git",    "make", "cmake", "ninja", "pip",   "tee",     "tail", "man"});
}

// Whether a command surely runs this word of its own, and does not copy or check it, say.
bool is_run(const Position& at) {
  Argv before = at.before();
  std::erase_if(before, [](const std::string& word) { return contains(word, "="); });
  return before.empty() || is_launcher(base_name(before[0])) || is_python(before[0]) ||
         before[0].starts_with('$') || (is_shell(before[0]) && at.previous() != "-n") ||
         is_one_of(before[0], {"source", ".", "apptainer", "singularity", "srun", "sudo", "su"});
}

bool only_asks(const Argv& arguments) {
  return std::ranges::any_of(arguments, [](const std::string& word) {
    return word == "--help" || word == "-h" || word == "--version";
  });
}

bool is_shell_script(const Position& at, const std::string& text) {
  if (text.starts_with("#!")) {
    return std::ranges::any_of(words_of(text.substr(0, text.find('\n')).erase(0, 2)), is_shell);
  }
  return at.word().ends_with(".sh") || is_shell(at.previous()) || at.previous() == "source" ||
         at.previous() == ".";
}

// An unknown $NAME may expand to flags, unless it stands where a flag's value or a model does.
bool may_hide_flags(const Argv& arguments) {
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].starts_with('$') &&
        (i == 0 || arguments[i] == "$@" ||
         !(is_flag(arguments[i - 1]) || arguments[i - 1] == "serve"))) {
      return true;
    }
  }
  return false;
}

class Search {
 public:
  Search(std::span<const Engine> engines, bool reads_files)
      : engines_(engines), reads_files_(reads_files) {}

  // `around` is what an engine among these words inherits from the commands around them.
  void in_command(const Argv& words, const Invocation& around) {
    if (words.empty() || only_mentions(words[0])) {
      return;
    }
    const std::size_t known = found.calls.size();
    for (Position at(words, around.directory); !at.at_end() && found.calls.size() == known;
         at.advance()) {
      const auto engine =
          std::ranges::find_if(engines_, [&](const auto& one) { return at.starts(one); });
      if (engine != engines_.end() && around.place == Place::kCommand) {
        found.calls.push_back(inside(at, around, &*engine));
      } else if (engine != engines_.end() && !only_asks(at.after())) {
        Invocation& call = found.calls.emplace_back(inside(at, around, &*engine));
        call.is_certain &= is_run(at) && !may_hide_flags(call.arguments);
      } else if (is_script(at)) {
        // After a shell's script come its name and its arguments.
        const Argv rest = at.after();
        Invocation within = inside(at, around);
        within.is_certain &= is_flag(at.previous());
        in_script({at.word(), "", {rest.begin() + (rest.empty() ? 0 : 1), rest.end()}}, within);
      }
    }
    // Files come second: a wrapper that hands the command's own words on tells nothing new.
    for (Position at(words, around.directory);
         reads_files_ && !at.at_end() && found.calls.size() == known; at.advance()) {
      if (!is_python(at.word()) || at.word().ends_with(".py")) {
        in_file(at, around);
      }
    }
  }

  Recognised found;
  std::optional<Invocation> hinted;  // the first

 private:
  static Invocation inside(const Position& at, Invocation around, const Engine* engine = nullptr) {
    const Argv before = at.before();
    around.engine = engine;
    around.launcher.insert(around.launcher.end(), before.begin(), before.end());
    around.arguments = at.after();
    return around;
  }

  // What follows a shell's -c, or other text that begins as a command does.
  [[nodiscard]] bool is_script(const Position& at) const {
    const std::string option = at.previous();
    if (at.is_pythons() || option.empty() ||
        at.word().find_first_of(" \n;&|") == std::string::npos) {
      return false;
    }
    const Argv inner = words_of(at.word());
    const std::string first = inner.empty() ? "" : base_name(inner[0]);
    return (is_flag(option) && (option.ends_with('c') || option == "--command")) ||
           is_launcher(first) || is_python(first) || first == "cd" || first == "exec" ||
           (!inner.empty() && std::ranges::any_of(engines_, [&](const Engine& engine) {
             return Position(inner, "").starts(engine);
           }));
  }

  void in_script(const Script& script, const Invocation& around) {
    if (depth_ == kDeepest) {
      return;
    }
    ++depth_;
    for_each_command(script, [&](const ShellCommand& command) {
      Invocation within = around;
      within.place = Place::kScript;
      within.is_certain &= command.is_certain;
      within.is_literal = command.is_literal || around.source.empty();
      within.directory = std::filesystem::path(around.directory) / command.directory;
      within.launcher.insert(within.launcher.end(), command.assignments.begin(),
                             command.assignments.end());
      in_command(command.words, within);
    });
    --depth_;
  }

  void in_file(const Position& at, const Invocation& around) {
    const std::string& word = at.word();
    const bool is_code = at.is_pythons() && is_flag(at.previous()) && at.previous().ends_with('c');
    const std::string path = std::filesystem::path(around.directory) / word;
    if ((at.is_pythons() && !is_code) || seen_.size() == kMostFiles ||
        !seen_.insert(cat(is_run(at) ? "run " : "", path)).second) {
      return;
    }
    const std::string text = is_code ? word : at.file_text();
    if (!text.empty() && !is_code && is_shell_script(at, text)) {
      Invocation within = inside(at, around);
      within.source = word;
      within.is_certain &= is_run(at);
      found.texts.push_back(text);
      in_script({text, os::parent_of(os::absolute(path)), at.after()}, within);
      return;
    }
    const bool is_python_code = is_code || word.ends_with(".py") || text.starts_with("#!");
    const bool is_image = (word.ends_with(".sif") || contains(word, "://")) &&
                          std::ranges::count(at.before(), "run") > 0;
    for (const Engine& engine : engines_) {
      if (hinted) {
        break;
      }
      if ((is_python_code && uses_unsized(text, engine) && !is_one_of(word, engine.programs)) ||
          (is_image && !engine.any_command && contains(lowercase(word), engine.name))) {
        Invocation& call = hinted.emplace(inside(at, around, &engine));
        call.place = Place::kHidden;
        call.source = is_code ? "the code after -c" : word;
      }
    }
    if (is_python_code) {
      found.texts.push_back(text);
    }
  }

  std::span<const Engine> engines_;
  bool reads_files_;
  int depth_ = 0;
  std::set<std::string> seen_;  // the words that have been tried as files
};

}  // namespace

Recognised recognise(const EngineTable& table, const Argv& command) {
  Search search(table.engines, true);
  search.in_command(command, {});
  // An image that is named after its engine says nothing new once that has been found.
  if (search.found.calls.empty() && search.hinted) {
    search.found.calls.push_back(*search.hinted);
  }
  return std::move(search.found);
}

Invocation invocation_of(const Engine& engine, const Argv& command) {
  Search search({&engine, 1}, false);
  search.in_command(command, {});
  if (!search.found.calls.empty()) {
    return search.found.calls.front();
  }
  const std::optional<Argv> script = script_of(command);
  return {&engine, script ? Place::kScript : Place::kCommand, shell_words(command),
          script.value_or(command)};
}

}  // namespace gpuadmit::cli
