#include "client/cli/engines/shell.h"

#include <algorithm>
#include <filesystem>

#include "core/base/text.h"
#include "os/files.h"

namespace gpuadmit::cli {
namespace {

constexpr std::string_view kNameLetters =
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
// Values can double with each line.
constexpr std::size_t kLongestValue = 4096;
constexpr std::size_t kMostCommands = 2000;
constexpr std::size_t kMostWords = 1000;

bool is_any(const std::string& word, const Argv& words) {
  return std::ranges::count(words, word) > 0;
}

bool is_assignment(const std::string& word) {
  const std::size_t end = word.find_first_not_of(kNameLetters);
  return end > 0 && end != std::string::npos && word[end] == '=';
}

class Reader {
 public:
  Reader(std::string_view script, Argv arguments)
      : rest_(script), arguments_(std::move(arguments)) {}

  std::vector<ShellCommand> read() {
    while (!rest_.empty() && commands_.size() < kMostCommands && words_.size() < kMostWords) {
      step(take(1)[0]);
    }
    end_command();
    return std::move(commands_);
  }

 private:
  std::string_view take(std::size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  // Up to and with the bracket that closes one which has been taken already.
  std::string_view take_through(char open, char close) {
    std::size_t end = 0;
    for (int depth = 1; end < rest_.size() && depth > 0; ++end) {
      depth += rest_[end] == close ? -1 : rest_[end] == open ? 1 : 0;
    }
    return take(end);
  }

  void step(char letter) {
    if (letter == '\\') {
      take(rest_.starts_with("\r\n") ? 1 : 0);
      const std::string_view next = take(1);
      word_ += next == "\n" ? "" : next;
    } else if (letter == '$') {
      expand();
    } else if (letter == '"') {
      is_quoted_ = !is_quoted_;
    } else if (is_quoted_) {
      word_ += letter;
    } else if (letter == '\'') {
      word_ += take(rest_.find('\''));
      take(1);
    } else if (letter == '#' && word_.empty()) {
      take(rest_.find('\n'));
    } else if (letter == '(' && word_.ends_with('=')) {
      read_array();
    } else if (letter == '<' || letter == '>') {
      skip_redirection(letter);
    } else if (std::string_view("\n;&|()").find(letter) != std::string_view::npos) {
      end_command();
      for (; letter == '\n' && !document_end_.empty() && !rest_.empty(); take(1)) {
        document_end_ = trim(take(rest_.find('\n'))) == document_end_ ? "" : document_end_;
      }
    } else if (letter == ' ' || letter == '\t' || letter == '\r') {
      end_word();
    } else {
      word_ += letter;
    }
  }

  // Its words are kept as one value, which "${NAME[@]}" splits again.
  void read_array() {
    std::string words(take_through('(', ')'));
    std::erase_if(words, [](char one) { return one == '"' || one == '\'' || one == ')'; });
    word_ += words;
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

  [[nodiscard]] std::optional<std::string> value_of(const std::string& name) const {
    if (const auto place = parse_integer<std::size_t>(name); place > 0U) {
      return *place <= arguments_.size() ? arguments_[*place - 1] : "";
    }
    if (name == "@" || name == "*") {
      return join(arguments_, " ");
    }
    const std::string value =
        assigned(assignments_, name).value_or(os::environment_variable(name.c_str()));
    return value.empty() ? std::nullopt : std::optional(value);
  }

  void expand() {
    if (rest_.starts_with('(')) {
      word_ += cat("$", take(1));
      word_ += take_through('(', ')');
      return;
    }
    const bool has_braces = !take(rest_.starts_with('{') ? 1 : 0).empty();
    const std::string name(take(rest_.starts_with('@') || rest_.starts_with('*')
                                    ? 1
                                    : rest_.find_first_not_of(kNameLetters)));
    const std::string_view form = has_braces ? take_through('{', '}') : "}";
    std::optional<std::string> value = value_of(name);
    if (form.starts_with(":-") || form.starts_with(":=")) {
      value = value.value_or("").empty() ? std::string(form.substr(2, form.size() - 3)) : value;
    } else if (form != "}" && form != "[@]}") {
      value.reset();
    }
    if (!value || name.starts_with("GPUADMIT_") || name == "CUDA_VISIBLE_DEVICES") {
      word_ += "$" + name;
    } else if (name == "@" && !is_assignment(word_)) {
      end_word();
      words_.insert(words_.end(), arguments_.begin(), arguments_.end());
    } else if ((is_quoted_ && form != "[@]}") || is_assignment(word_)) {
      word_ += value->substr(0, kLongestValue);
    } else {
      for (const std::string_view part : split(*value, " \t\r\n")) {
        word_ += part;
        if (part.end() != std::string_view(*value).end()) {
          end_word();
        }
      }
    }
  }

  void end_word() {
    if (!word_.empty()) {
      words_.push_back(std::exchange(word_, "").substr(0, kLongestValue));
    }
  }

  void end_command() {
    end_word();
    Argv words = std::exchange(words_, {});
    while (!words.empty() && is_any(words[0], {"if", "while", "until", "{", "then", "do", "else",
                                               "elif", "!", "exec", "export", "local"})) {
      depth_ += is_any(words[0], {"if", "while", "until", "{"}) ? 1 : 0;
      words.erase(words.begin());
    }
    if (std::ranges::all_of(words, is_assignment)) {
      // What a branch sets may or may not hold afterwards.
      for (const std::string& word : words) {
        const std::string name = word.substr(0, word.find('='));
        assignments_.push_back(depth_ == 0 ? word : cat(name, "=$", name));
      }
    } else if (is_any(words[0], {"case", "for", "select", "function"})) {
      depth_ += words[0] != "function" || words.back() == "{" ? 1 : 0;
    } else if (is_any(words[0], {"fi", "done", "esac", "}"})) {
      depth_ = std::max(0, depth_ - 1);
    } else if (words[0] == "shift") {
      arguments_.erase(arguments_.begin(), arguments_.begin() + (arguments_.empty() ? 0 : 1));
    } else if (words[0] == "cd" && words.size() > 1) {
      directory_ = (std::filesystem::path(directory_) / words[1]).string().substr(0, kLongestValue);
    } else {
      commands_.push_back({std::move(words), assignments_, directory_, depth_ == 0});
    }
    if (assignments_.size() > kMostAssignments) {
      assignments_.erase(assignments_.begin(), assignments_.end() - kMostAssignments);
    }
  }

  static constexpr std::ptrdiff_t kMostAssignments = 200;

  std::string_view rest_;
  Argv arguments_;
  std::string word_;
  bool is_quoted_ = false;
  Argv words_;
  std::string document_end_;  // of a here-document, which starts on the next line
  Argv assignments_;
  std::string directory_;
  int depth_ = 0;
  std::vector<ShellCommand> commands_;
};

}  // namespace

std::vector<ShellCommand> commands_of(std::string_view script, const Argv& arguments) {
  return Reader(script, arguments).read();
}

}  // namespace gpuadmit::cli
