#include "daemon/service/options.h"

#include <CLI/CLI.hpp>

#include "core/base/check.h"
#include "daemon/base/log.h"
#include "os/paths.h"
#include "version.h"

namespace gpuadmit::daemon {
namespace {

std::string explain(const CLI::App& app, const CLI::ParseError& error) {
  const std::vector<std::string> unknown = app.remaining();
  if (unknown.empty() || !unknown.front().starts_with("--")) {
    return error.what();
  }
  std::vector<std::string> names;
  for (const CLI::Option* option : app.get_options()) {
    names.push_back(option->get_name());
  }
  const std::string name = unknown.front().substr(0, unknown.front().find('='));
  return cat("there is no option ", quote(name), "; the nearest is ",
             quote(nearest(name, {names.begin(), names.end()})));
}

Status fill_in_default_paths(Options& options) {
  std::string socket = os::kDefaultSocket;
  std::string state_dir = os::kDefaultStateDir;
  if (options.is_users_own) {
    const std::string home = os::environment_variable("HOME");
    socket = os::user_socket();
    state_dir = os::xdg_directory("XDG_STATE_HOME", home + "/.local/state");
    options.config.folder = os::xdg_directory("XDG_CONFIG_HOME", home + "/.config");
    if (!home.starts_with('/') && options.state_dir.empty() &&
        !os::environment_variable("XDG_STATE_HOME").starts_with('/')) {
      return invalid("--user: set HOME or XDG_STATE_HOME, or give --state-dir");
    }
  }
  options.socket = options.socket.empty() ? socket : options.socket;
  if (options.state_dir.empty()) {
    options.state_dir = cat(state_dir, options.machine ? "/simulated" : "");
  }
  return Done{};
}

}  // namespace

Result<Options, int> parse_options(int argc, char** argv) {
  Options options;
  const CLI::Validator not_empty(
      [](const std::string& text) { return text.empty() ? "must not be empty" : ""; }, "");
  CLI::App app("Grants GPU memory to the workers of one host.", "gpuadmitd");
  app.set_version_flag("--version", cat("gpuadmitd ", kVersion));
  const auto path = [&](const char* name, auto& target, const char* type, const std::string& help) {
    app.add_option(name, target, help)->type_name(type)->check(not_empty);
  };
  path("--config", options.config.file, "FILE",
       cat("Default: ", os::kDefaultConfig, ", if it exists"));
  path("--socket", options.socket, "PATH", cat("Default: systemd's, or ", os::kDefaultSocket));
  path("--state-dir", options.state_dir, "DIR",
       cat("Default: ", os::kDefaultStateDir, "; with --simulate, simulated/ in it"));
  path("--simulate", options.machine, "MACHINE",
       "Serve a simulated machine: a TOML file, or h100, 8xh100, workstation, gb10 or mig");
  app.add_flag("--user", options.is_users_own,
               "Serve only this user, without root: the defaults are in the XDG folders");
  CLI::Option* check = app.add_flag("--check-config", options.check_config,
                                    "Check the config and the classes against the GPUs, and exit");
  CLI::Option* print = app.add_flag("--print-records", options.print_records,
                                    "Print every stored record as JSON, and exit");
  app.add_flag("--start-afresh", options.start_afresh,
               "Set the database aside, keeping only the generations, and exit")
      ->excludes(check, print);
  print->excludes(check);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& done) {
    return app.exit(done);
  } catch (const CLI::ParseError& error) {
    report_fatal(cat(explain(app, error), "; see `gpuadmitd --help`"));
    return 2;
  }
  if (const Status filled = fill_in_default_paths(options); !filled) {
    report_fatal(filled.error().message);
    return 2;
  }
  return options;
}

}  // namespace gpuadmit::daemon
