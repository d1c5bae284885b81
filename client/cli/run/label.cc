#include "client/cli/run/label.h"

#include <algorithm>

#include "client/cli/layout.h"
#include "core/base/text.h"

namespace gpuadmit::cli {

std::string default_label(const Argv& command) {
  constexpr std::size_t kLongest = 48;
  // An option, an assignment, a URL or a shell's script may contain a secret.
  const auto is_plain = [](const std::string& word) {
    return !word.starts_with('-') && word.find_first_of("=: ") == std::string::npos;
  };
  auto name = command.begin();
  if (is_launcher(base_name(*name)) ||
      is_one_of(*name, {"sh", "bash", "torchrun", "accelerate", "deepspeed"})) {
    const auto script = std::ranges::find_if(command, [&](const std::string& word) {
      return is_plain(word) && (is_python(word) || word.ends_with(".py") || word.ends_with(".sh"));
    });
    name = script == command.end() ? name : script;
  }
  if (const auto target = python_target(name + 1, command.end());
      is_python(*name) && !name->ends_with(".py") && target != command.end()) {
    name = target;
  }
  std::string label = fit(base_name(*name), kLongest);
  for (auto word = name + 1; word != command.end() && word - name < 3 && is_plain(*word) &&
                             label.size() + word->size() <= kLongest;
       ++word) {
    label += " " + printable(*word);
  }
  return label;
}

}  // namespace gpuadmit::cli
