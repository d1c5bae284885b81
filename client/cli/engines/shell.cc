#include "client/cli/engines/shell.h"

#include <algorithm>
#include <utility>

#include "client/cli/engines/shell_state.h"
#include "core/base/text.h"

namespace gpuadmit::cli {
namespace {

using Use = std::function<void(const ShellCommand&)>;

constexpr int kDeepestSubstitution = 3;

// Splits a script into words and commands.
class Reader {
 public:
  Reader(const Script& script, const Use& use, int depth)
      : script_(script), use_(use), depth_(depth), rest_(script.text), state_(script.arguments) {}

  void read() {
    while (!rest_.empty()) {
      const char letter = take(1)[0];
      if (!read_within_word(letter)) {
        read_between_words(letter);
      }
    }
    end_command();
  }

 private:
  std::string_view take(std::size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  bool skip(std::string_view text) { return rest_.starts_with(text) && !take(text.size()).empty(); }

  // What stands before the mark that closes one which has been taken already.
  std::string_view take_enclosed(char open, char close) {
    std::size_t end = 0;
    for (int depth = 1; end < rest_.size(); ++end) {
      depth += rest_[end] == close ? -1 : rest_[end] == open ? 1 : 0;
      if (depth == 0) {
        break;
      }
    }
    const std::string_view inside = take(end);
    take(1);
    return inside;
  }

  void add(std::string_view text) { word_ += text.substr(0, kLongestValue - word_.size()); }

  bool read_within_word(char letter) {
    if (letter == '\\') {
      add(skip("\n") || skip("\r\n") ? "" : take(1));
    } else if (letter == '`' || (letter == '$' && skip("("))) {
      substitute(letter == '`' ? take_enclosed('`', '`') : take_enclosed('(', ')'));
    } else if (letter == '$' && !is_quoted_ && skip("'")) {
      while (!rest_.empty() && !skip("'")) {
        add(take(skip("\\") ? 1 : std::max<std::size_t>(1, rest_.find_first_of("'\\"))));
      }
    } else if (letter == '$') {
      expand();
    } else if (letter == '"') {
      is_quoted_ = !is_quoted_;
    } else if (letter == '\'' && !is_quoted_) {
      add(take_enclosed('\'', '\''));
    } else if (letter == '(' && !is_quoted_ && word_.ends_with('=')) {
      // An array is kept as one value, which "${NAME[@]}" splits again.
      add(cat(" ", join(words_of(take_enclosed('(', ')')), " "), " "));
    } else if (is_quoted_ || !contains(" \t\r\n;&|()<>#", {&letter, 1}) ||
               (letter == '#' && !word_.empty())) {
      add({&letter, 1});
    } else {
      return false;
    }
    return true;
  }

  void read_between_words(char letter) {
    if (letter == '#') {
      take(rest_.find('\n'));
    } else if (letter == '<' || letter == '>' || (letter == '&' && rest_.starts_with('>'))) {
      skip_redirection(letter);
    } else if (letter == '(' && rest_.starts_with('(')) {
      take_enclosed('(', ')');
    } else if (contains(" \t\r", {&letter, 1})) {
      end_word();
    } else {
      end_at(letter);
    }
  }

  void end_at(char separator) {
    end_word();
    const bool was_certain = command_.is_certain;
    const bool is_test =
        !command_.words.empty() && is_one_of(command_.words[0], {"[", "[[", "test"});
    end_command();
    if (separator == '|' && skip("|")) {
      command_.is_certain = false;
    } else if (separator == '&' && skip("&")) {
      command_.is_certain = was_certain && !is_test;
    } else if (separator == '(') {
      outer_directory_ = state_.directory;
    } else if (separator == ')' && outer_directory_) {
      state_.directory = *std::exchange(outer_directory_, std::nullopt);
    }
    for (; separator == '\n' && !document_end_.empty() && !rest_.empty(); take(1)) {
      document_end_ = trim(take(rest_.find('\n'))) == document_end_ ? "" : document_end_;
    }
  }

  void skip_redirection(char letter) {
    word_ = parse_integer<int>(word_) ? "" : word_;
    end_word();
    const bool is_document = letter == '<' && rest_.starts_with('<') && !rest_.starts_with("<<");
    take(rest_.find_first_not_of("<>&- "));
    const std::vector<std::string_view> target =
        split(take(rest_.find_first_of(" \r\n;&|)")), "\"'\\");
    document_end_ = is_document && !target.empty() ? target[0] : document_end_;
  }

  // The output of two idioms is known: a program's path, and the script's own folder.
  void substitute(std::string_view inner) {
    command_.is_literal = false;
    const Argv words = words_of(inner);
    if (words.size() > 1 && is_one_of(words[0], {"which", "command"})) {
      add(words.back());
    } else if (contains(inner, "dirname") &&
               (contains(inner, "$0") || contains(inner, "BASH_SOURCE"))) {
      add(script_.folder.empty() ? "." : script_.folder);
    } else {
      add("$(...)");
      if (depth_ < kDeepestSubstitution && !inner.starts_with('(')) {
        const Use as_uncertain = [this](ShellCommand command) {
          command.is_certain = false;
          use_(command);
        };
        Reader({inner, script_.folder, state_.arguments}, as_uncertain, depth_ + 1).read();
      }
    }
  }

  void expand() {
    command_.is_literal = false;
    const bool has_braces = skip("{");
    const std::string name(
        take(rest_.starts_with('@') || rest_.starts_with('*') ? 1 : length_of_name(rest_)));
    const std::string_view form = has_braces ? take_enclosed('{', '}') : "";
    auto [value, is_certain] = state_.value_of(name);
    if (form.starts_with(":-") || form.starts_with(":=")) {
      value = value.value_or("").empty() ? std::string(form.substr(2)) : value;
    } else if (!form.empty() && form != "[@]" && !form.starts_with(":?")) {
      value.reset();
    }
    if (!value || name.starts_with("GPUADMIT_") || name == "CUDA_VISIBLE_DEVICES") {
      add("$" + name);
      return;
    }
    command_.is_certain = command_.is_certain && is_certain;
    if (is_assignment(word_) || (is_quoted_ && name != "@" && form != "[@]")) {
      add(*value);
      return;
    }
    const std::vector<std::string_view> parts =
        name == "@"
            ? std::vector<std::string_view>(state_.arguments.begin(), state_.arguments.end())
            : split(*value, " \t\r\n");
    for (std::size_t i = 0; i < parts.size(); ++i) {
      if (i > 0) {
        end_word();
      }
      add(parts[i]);
    }
  }

  void end_word() {
    if (!word_.empty() && command_.words.size() < kMostWords) {
      command_.words.push_back(word_);
    }
    word_.clear();
  }

  // A line may end after && or ||, which then still holds.
  void end_command() {
    end_word();
    if (!command_.words.empty()) {
      if (ShellCommand command = std::exchange(command_, {}); state_.follow(command)) {
        use_(command);
      }
    }
  }

  const Script script_;
  const Use& use_;
  const int depth_;
  std::string_view rest_;
  ShellState state_;
  ShellCommand command_;
  std::string word_;
  bool is_quoted_ = false;
  std::string document_end_;                    // of a here-document, which starts on the next line
  std::optional<std::string> outer_directory_;  // in a subshell
};

}  // namespace

void for_each_command(const Script& script, const Use& use) { Reader(script, use, 0).read(); }

}  // namespace gpuadmit::cli
