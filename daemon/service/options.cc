#include "daemon/service/options.h"

#include <CLI/CLI.hpp>

#include "core/base/text.h"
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

}  // namespace

Result<Options, int> parse_options(int argc, char** argv) {
  Options options{.socket = os::kDefaultSocket};
  const CLI::Validator not_empty(
      [](const std::string& text) { return text.empty() ? "must not be empty" : ""; }, "");
  CLI::App app("Grants GPU memory to the workers of one host.", "gpuadmitd");
  app.set_version_flag("--version", cat("gpuadmitd ", kVersion));
  const auto path = [&](const char* name, auto& target, const char* type, const std::string& help) {
    app.add_option(name, target, help)->type_name(type)->check(not_empty);
  };
  path("--config", options.config, "FILE", cat("Default: ", os::kDefaultConfig, ", if it exists"));
  path("--socket", options.socket, "PATH", cat("Default: systemd's, or ", os::kDefaultSocket));
  path("--state-dir", options.state_dir, "DIR",
       cat("Default: ", os::kDefaultStateDir, "; with --simulate, simulated/ in it"));
  path("--simulate", options.machine, "MACHINE",
       "Serve a simulated machine: a TOML file, or h100, 8xh100, workstation or gb10");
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
  if (options.state_dir.empty()) {
    options.state_dir = cat(os::kDefaultStateDir, options.machine ? "/simulated" : "");
  }
  return options;
}

}  // namespace gpuadmit::daemon
