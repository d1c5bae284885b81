#include "client/cli/arguments.h"

#include <CLI/CLI.hpp>
#include <algorithm>

#include "client/cli/command_table.h"
#include "client/cli/commands.h"
#include "client/cli/console.h"
#include "client/cli/help.h"
#include "client/cli/run/label.h"
#include "core/base/text.h"

namespace gpuadmit::cli {
namespace {

// CLI11 reports what is missing, which is often only the result of a misspelt word before it.
std::string explain(const CLI::App& top, std::string message) {
  const bool in_command = top.remaining().empty() && !top.get_subcommands().empty();
  const CLI::App& app = in_command ? *top.get_subcommands().front() : top;
  const std::string word = app.remaining().empty() ? "" : app.remaining().front();
  std::vector<std::string> names;
  if (word.starts_with('-')) {
    for (const CLI::Option* option :
         app.get_options([](const auto* one) { return one->nonpositional(); })) {
      names.push_back(option->get_name());
    }
  } else if (!word.empty()) {
    for (const CLI::App* command : app.get_subcommands({})) {
      names.push_back(command->get_name());
    }
  }
  if (!names.empty()) {
    const std::string name = word.substr(0, word.find('='));
    message = cat("there is no ", word.starts_with('-') ? "option " : "command ", quote(name),
                  "; the nearest is ", quote(nearest(name, {names.begin(), names.end()})));
  }
  return cat(message, "; see `gpuadmit ", in_command ? app.get_name() + " " : "", "--help`");
}

// The command that `run` is to start. `unparsed` are the words that CLI11 has left before any "--".
// If the command has begun there, that "--" is its own.
Argv command_to_run(Argv unparsed, Argv::const_iterator dashes, Argv::const_iterator end) {
  if (!unparsed.empty() && unparsed.front().starts_with('-')) {
    throw CLI::ExtrasError({unparsed.front()});
  }
  unparsed.insert(unparsed.end(), unparsed.empty() && dashes != end ? dashes + 1 : dashes, end);
  return unparsed;
}

void check_together(const Arguments& arguments) {
  if (arguments.is_run == arguments.argv.empty()) {
    throw CLI::ValidationError(arguments.is_run ? "the command to run is missing"
                                                : "only `run` takes a command after --");
  }
  if (arguments.request.auto_size && arguments.request.label.empty()) {
    throw CLI::ValidationError(
        "--mem", cat("auto learns from your earlier runs with the same label, so add --label ",
                     arguments.is_run ? shell_quoted(default_label(arguments.argv)) : "NAME"));
  }
}

}  // namespace

Result<Arguments, int> parse_arguments(std::vector<std::string> words) {
  Arguments arguments{.request = {.processes = 1}};
  CLI::App program;
  declare_commands(program, arguments);
  const CLI::App& run_command = *program.get_subcommand("run");
  const auto dashes = std::ranges::find(words, "--");
  try {
    // CLI11 takes its words from the back.
    program.parse(Argv(std::make_reverse_iterator(dashes), words.rend()));
    arguments.is_run = run_command.parsed();
    arguments.argv = command_to_run(run_command.remaining(), dashes, words.end());
    check_together(arguments);
  } catch (const CLI::CallForHelp&) {
    const std::vector<CLI::App*> chosen = program.get_subcommands();
    print(help_page(chosen.empty() ? program : *chosen.front()));
    return kDone;
  } catch (const CLI::CallForAllHelp&) {
    print(all_help_pages(program));
    return kDone;
  } catch (const CLI::Success& done) {
    return program.exit(done);
  } catch (const CLI::ParseError& error) {
    const int status = run_command.parsed() ? kRunFailed : kUsage;
    const bool json = std::find(words.begin(), dashes, "--json") != dashes;
    Console("", json).fail(status, printable(explain(program, error.what())));
    return status;
  }
  arguments.request.gate = arguments.request.gate || arguments.request.gate_timeout;
  return arguments;
}

}  // namespace gpuadmit::cli
