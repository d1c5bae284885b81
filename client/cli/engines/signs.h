// The signs by which one word of a command starts an engine.
#pragma once

#include "client/cli/engines/table.h"

namespace gpuadmit::cli {

// One word of a command, with what the words before it mean for it.
class Position {
 public:
  // `directory` is where the command runs, relative to ours.
  Position(const Argv& words, std::string directory)
      : words_(words), directory_(std::move(directory)), word_(words.begin()) {}

  [[nodiscard]] bool at_end() const { return word_ == words_.end(); }
  void advance();

  [[nodiscard]] const std::string& word() const { return *word_; }
  [[nodiscard]] std::string previous() const { return word_ == words_.begin() ? "" : word_[-1]; }
  [[nodiscard]] Argv before() const { return {words_.begin(), word_}; }
  [[nodiscard]] Argv after() const { return {word_ + 1, words_.end()}; }
  // Whether it is an argument of a Python script, or of the code after -c.
  [[nodiscard]] bool is_pythons() const { return after_script_ || target_ == words_.end(); }

  [[nodiscard]] bool starts(const Engine& engine) const;
  // That of the small, regular file which the word names, or else empty.
  [[nodiscard]] std::string file_text() const;

 private:
  [[nodiscard]] bool is_any(const Argv& phrases) const;
  [[nodiscard]] bool is_value() const;
  [[nodiscard]] bool may_be_run() const;
  [[nodiscard]] bool is_surely_run() const;
  [[nodiscard]] bool is_script_of(const Engine& engine) const;
  [[nodiscard]] std::string module() const;

  const Argv& words_;
  std::string directory_;
  Argv::const_iterator word_;
  std::optional<Argv::const_iterator> target_;  // what the last Python runs; the end, for its -c
  bool after_script_ = false;
};

// Whether the Python code imports the engine, and takes no notice of the grant.
bool uses_unsized(const std::string& code, const Engine& engine);

}  // namespace gpuadmit::cli
