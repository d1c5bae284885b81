#include "client/cli/engines/signs.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>

#include "core/base/text.h"
#include "os/files.h"
#include "os/spawn.h"

namespace gpuadmit::cli {
namespace {

// Without a folder, or a version as in `uvx vllm@0.9`. Empty for an assignment.
std::string program_of(const std::string& word) {
  const std::string name = word.substr(0, word.find("=="));
  return contains(name, "=") ? "" : base_name(name).substr(0, base_name(name).find('@'));
}

bool is_in_package(std::string_view module, const Argv& packages) {
  return std::ranges::any_of(packages, [&](const std::string& package) {
    return cat(module, ".").starts_with(package + ".");
  });
}

bool imports(const std::string& code, const Argv& packages) {
  return std::ranges::any_of(split(code, "\r\n;"), [&](std::string_view line) {
    const std::vector<std::string_view> words = split(line, " \t,");
    return words.size() > 1 && (words[0] == "import" || words[0] == "from") &&
           std::any_of(words.begin() + 1, words[0] == "from" ? words.begin() + 2 : words.end(),
                       [&](std::string_view one) { return is_in_package(one, packages); });
  });
}

}  // namespace

void Position::advance() {
  if (word_->ends_with(".py")) {
    after_script_ = true;
  } else if (is_python(*word_)) {
    target_ = python_target(word_ + 1, words_.end());
    after_script_ = false;
  }
  ++word_;
}

std::string Position::file_text() const {
  constexpr Bytes kLargest = 256 * kKiB;
  std::error_code error;
  std::string path = std::filesystem::path(directory_) / *word_;
  if (!contains(*word_, "/") && (word_ == words_.begin() || !os::exists(path))) {
    path = word_ == words_.begin() || is_launcher(base_name(words_[0])) ? os::find_program(*word_)
                                                                        : "";
  }
  // A compiled program is told by its first bytes, and most files that a script names are such.
  std::array<char, 4> start{};
  if (std::filesystem::file_size(path, error) > kLargest ||
      !std::ifstream(path).read(start.data(), start.size()) || start[0] == '\177') {
    return "";
  }
  const Result<std::string> text = os::read_file(path, kLargest);
  return text ? *text : "";
}

// Such as "vllm serve". Options, each perhaps with a value, may stand before a subcommand.
bool Position::is_any(const Argv& phrases) const {
  return std::ranges::any_of(phrases, [&](const std::string& phrase) {
    const std::vector<std::string_view> wanted = split(phrase, " ");
    if (program_of(*word_) != wanted[0]) {
      return false;
    }
    auto next = word_ + 1;
    while (wanted.size() > 1 && next != words_.end() && *next != wanted[1] &&
           (is_flag(*next) || is_flag(next[-1]))) {
      ++next;
    }
    return std::ssize(wanted) - 1 <= words_.end() - next &&
           std::equal(wanted.begin() + 1, wanted.end(), next) &&
           (wanted.size() > 1 || may_be_run());
  });
}

bool Position::is_value() const { return is_flag(previous()) && previous() != "--"; }

// After a flag, a program's name may be run, as in `strace -f llama-server -m x`, or be only that
// flag's value, as in `pytest -k llama-server`.
bool Position::may_be_run() const {
  return !is_value() || (!after_script_ && !target_ &&
                         (is_launcher(base_name(words_[0])) || contains(*word_, "/") ||
                          (word_ + 1 != words_.end() && is_flag(word_[1]))));
}

// Where a program is expected. Elsewhere its name may be that of a package, folder or environment.
bool Position::is_surely_run() const {
  const Argv of_packages = {"install", "uninstall", "add", "remove", "activate", "pip"};
  const auto first =
      std::ranges::find_if(words_, [](const auto& one) { return !contains(one, "="); });
  return word_ == first || word_ == target_ ||
         (!after_script_ && !target_ && std::ranges::find_first_of(words_, of_packages) > word_ &&
          (contains(*word_, "bin/") || (is_launcher(base_name(words_[0])) && !is_value())));
}

bool Position::is_script_of(const Engine& engine) const {
  const std::string path = lowercase(os::absolute(std::filesystem::path(directory_) / *word_));
  const std::string text = engine.script_has.empty() ? "" : file_text();
  return std::ranges::any_of(engine.scripts,
                             [&](const auto& end) { return path.ends_with(lowercase(end)); }) ||
         std::ranges::any_of(engine.script_has, [&](const auto& it) { return contains(text, it); });
}

// After -m, -um or --module, or in -mNAME.
std::string Position::module() const {
  const auto ends_in_m = [](const std::string& option, std::size_t length) {
    return option.starts_with('-') && option.find_first_not_of("bBdEiIOPqsSuv", 1) == length - 1 &&
           option[length - 1] == 'm';
  };
  if (previous() == "--module" || ends_in_m(previous(), previous().size())) {
    return *word_;
  }
  const std::size_t start = word_->find('m') + 1;
  return start > 0 && ends_in_m(*word_, start) ? word_->substr(start) : "";
}

bool Position::starts(const Engine& engine) const {
  if (const std::string name = after_script_ ? "" : module(); is_in_package(name, engine.modules)) {
    return (contains(name, ".") || word_ == target_) && !is_in_package(name, engine.clients);
  }
  if (word_->ends_with(".py")) {
    return !after_script_ && is_script_of(engine);
  }
  return !is_any(engine.clients) &&
         (is_any(engine.commands) || (is_any(engine.programs) && is_surely_run()));
}

bool uses_unsized(const std::string& code, const Engine& engine) {
  return imports(code, engine.modules) && !contains(code, "GPUADMIT_") &&
         !imports(code, {"gpuadmit"});
}

}  // namespace gpuadmit::cli
