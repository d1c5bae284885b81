#include "client/cli/engines/shell_state.h"

#include <algorithm>
#include <filesystem>

#include "core/base/text.h"
#include "os/files.h"

namespace gpuadmit::cli {
namespace {

constexpr std::size_t kMostVariables = 200;
constexpr std::size_t kLongestSetting = 256;

bool is_any(const std::string& word, const Argv& words) {
  return std::ranges::count(words, word) > 0;
}

}  // namespace

std::size_t length_of_name(std::string_view text) {
  text = text.substr(0, kLongestSetting);
  const auto is_letter = [](unsigned char one) { return std::isalnum(one) != 0 || one == '_'; };
  return static_cast<std::size_t>(std::ranges::find_if_not(text, is_letter) - text.begin());
}

bool is_assignment(const std::string& word) {
  const std::string_view rest = std::string_view(word).substr(length_of_name(word));
  return rest.size() < word.size() && (rest.starts_with('=') || rest.starts_with("+="));
}

ShellState::Value ShellState::value_of(const std::string& name) const {
  if (const auto place = parse_integer<std::size_t>(name); place > 0U) {
    return {*place <= arguments.size() ? arguments[*place - 1] : "", knows_arguments_};
  }
  if (name == "@" || name == "*") {
    return {join(arguments, " "), knows_arguments_};
  }
  if (const auto own = variables_.find(name); own != variables_.end()) {
    return own->second;
  }
  const std::string inherited = os::environment_variable(name.c_str());
  return {inherited.empty() ? std::nullopt : std::optional(inherited), !has_sourced_};
}

void ShellState::assign(const std::string& word, bool is_certain) {
  const std::string name = word.substr(0, length_of_name(word));
  const Value before = word[name.size()] == '+' ? value_of(name) : Value();
  if (variables_.size() < kMostVariables || variables_.contains(name)) {
    const std::string text = before.text.value_or("") + word.substr(word.find('=') + 1);
    variables_[name] = {text.substr(0, kLongestValue), is_certain && before.is_certain};
  }
}

bool ShellState::follow_builtin(const Argv& words, bool is_certain) {
  const std::string& name = words[0];
  const std::string first = words.size() > 1 ? words[1] : "";
  if (is_any(name, {"export", "local", "readonly", "declare"}) ||
      std::ranges::all_of(words, is_assignment)) {
    for (const std::string& word : words) {
      if (is_assignment(word)) {
        assign(word, is_certain);
      }
    }
  } else if (is_any(name, {"case", "for", "select", "function"})) {
    depth_ += name != "function" || words.back() == "{" ? 1 : 0;
  } else if (is_any(name, {"fi", "done", "esac", "}"})) {
    depth_ = std::max(0, depth_ - 1);
  } else if (name == "shift") {
    const auto count = std::min(parse_integer<std::size_t>(first).value_or(1), arguments.size());
    arguments.erase(arguments.begin(), arguments.begin() + static_cast<std::ptrdiff_t>(count));
    knows_arguments_ = knows_arguments_ && is_certain;
  } else if (name == "set" && first == "--") {
    arguments.assign(words.begin() + 2, words.end());
    knows_arguments_ = is_certain;
  } else if (name == "cd") {
    directory = (std::filesystem::path(directory) / first).string().substr(0, kLongestValue);
  } else if (name == "exit") {
    may_have_ended_ = may_have_ended_ || first.empty() || first == "0";
  } else {
    has_sourced_ = has_sourced_ || name == "source" || name == ".";
    return false;
  }
  return true;
}

bool ShellState::follow(ShellCommand& command) {
  Argv& words = command.words;
  const Argv openers = {"if", "while", "until", "{"};
  bool is_last = false;
  for (; !words.empty() && (is_any(words[0], openers) ||
                            is_any(words[0], {"then", "do", "else", "elif", "!", "exec"}));
       words.erase(words.begin())) {
    depth_ += is_any(words[0], openers) ? 1 : 0;
    is_last = words[0] == "exec";
  }
  command.is_certain = command.is_certain && depth_ == 0 && !may_have_ended_;
  if (words.empty() || follow_builtin(words, command.is_certain)) {
    return false;
  }
  may_have_ended_ = may_have_ended_ || is_last;
  command.directory = directory;
  for (const auto& [name, value] : variables_) {
    if (value.text->size() <= kLongestSetting) {
      command.assignments.push_back(cat(name, "=", *value.text));
    }
  }
  return true;
}

}  // namespace gpuadmit::cli
