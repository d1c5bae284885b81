// What a script's commands so far mean for the next: its variables, directory and branches.
#pragma once

#include <map>

#include "client/cli/engines/shell.h"

namespace gpuadmit::cli {

// Values can double with each line.
inline constexpr std::size_t kLongestValue = 4096;
inline constexpr std::size_t kMostWords = 1000;

bool is_assignment(const std::string& word);
std::size_t length_of_name(std::string_view text);

class ShellState {
 public:
  struct Value {
    std::optional<std::string> text;
    bool is_certain = true;
  };

  explicit ShellState(Argv given) : arguments(std::move(given)) {}

  [[nodiscard]] Value value_of(const std::string& name) const;
  // Returns false where the shell acts on the words itself, and otherwise completes the command.
  bool follow(ShellCommand& command);

  Argv arguments;
  std::string directory;

 private:
  void assign(const std::string& word, bool is_certain);
  bool follow_builtin(const Argv& words, bool is_certain);

  std::map<std::string, Value> variables_;
  int depth_ = 0;  // of branches, loops and functions
  bool may_have_ended_ = false;
  bool has_sourced_ = false;
  bool knows_arguments_ = true;
};

}  // namespace gpuadmit::cli
