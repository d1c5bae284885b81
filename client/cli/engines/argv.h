// Finds programs, flags and variables in a command's arguments, without running it.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace gpuadmit::cli {

using Argv = std::vector<std::string>;

inline bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}
std::string base_name(const std::string& path);
bool is_one_of(const std::string& path, const Argv& programs);
// Whether it runs another program, which stands somewhere among its arguments.
bool is_launcher(std::string_view program);
bool is_shell(const std::string& word);
bool is_python(const std::string& word);
// Among Python's arguments, the script or the module after -m. With -c or neither, `end`.
Argv::const_iterator python_target(Argv::const_iterator word, Argv::const_iterator end);

// Whether the name is a flag's, and not a variable's.
inline bool is_flag(const std::string& name) { return name.starts_with('-'); }

// The words of a shell's script, roughly.
Argv words_of(std::string_view script);
// Those of the script in `sh -c SCRIPT`, or nothing for another kind of command.
std::optional<Argv> script_of(const Argv& command);
// The words among which the command may set a variable or start another program.
Argv shell_words(const Argv& command);
// The last value that one of the words gives it, as in `env NAME=VALUE program`.
std::optional<std::string> assigned(const Argv& words, const std::string& variable);
// The launcher among them that starts its command without our variables, as sudo does, or "".
std::string dropping_environment(const Argv& words);

// Puts each figure in the place of its {name}.
std::string substitute(std::string text, const std::map<std::string, std::string>& figures);
// As a shell would need it.
std::string shell_quoted(const std::string& word);

}  // namespace gpuadmit::cli
