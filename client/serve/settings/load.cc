#include "client/serve/settings/load.h"

#include "client/cli/run/preflight.h"
#include "client/serve/settings/engine_command.h"
#include "core/base/check.h"
#include "core/base/toml_reader.h"
#include "os/spawn.h"

namespace gpuadmit::serve {
namespace {

// Only the daemon knows whether it enforces by default, so what either way allows is let pass.
// The keeper checks again, and prints the warnings.
Status check_command(const ModelSettings& model, Missing missing, Argv& warnings) {
  const cli::Arguments arguments = arguments_to_examine(model.start);
  if (const auto plain = cli::examine(arguments, false); !plain && !cli::examine(arguments, true)) {
    return prefixed(model.place, plain.error());
  }
  const Argv environment(model.start.environment().begin(), model.start.environment().end());
  if (const Status found = os::check_runnable(model.start.command(0));
      !found && !cli::assigned(environment, "PATH")) {
    const std::string message = cat(model.place, ": ", printable(found.error().message));
    if (missing == Missing::kIsError) {
      return invalid(message);
    }
    warnings.push_back(message);
  }
  return Done{};
}

Result<std::string> read_text(const std::string& file) {
  auto text = os::read_file(file, core::kMaxTomlBytes);
  return text ? text : invalid(text.error().message);
}

}  // namespace

Result<Settings> load_settings(const std::string& file, Missing missing) {
  GPUADMIT_ASSIGN(const cli::EngineTable engines, cli::load_engines());
  GPUADMIT_ASSIGN(const std::string text, read_text(file));
  GPUADMIT_ASSIGN(Settings settings, parse_settings(file, text, engines));
  if (!settings.api_key_file.empty()) {
    GPUADMIT_ASSIGN(const std::string keys, read_text(settings.api_key_file));
    GPUADMIT_ASSIGN(settings.keys, parse_keys(settings.api_key_file, keys));
  }
  for (const ModelSettings& model : settings.models) {
    GPUADMIT_TRY(check_command(model, missing, settings.warnings));
  }
  return settings;
}

}  // namespace gpuadmit::serve
