#include "client/cli/help.h"

#include <algorithm>
#include <set>

#include "client/cli/layout.h"
#include "core/base/text.h"

namespace gpuadmit::cli {
namespace {

using Options = std::vector<const CLI::Option*>;

struct Entry {
  std::string name;
  std::string description;
};

// Each description starts in `column`, and so do its further lines, as help2man needs.
std::string list_of(const std::vector<Entry>& entries, std::size_t column) {
  std::string text;
  for (const auto& [name, description] : entries) {
    text += wrap_beside("  " + name, description, column);
  }
  return text;
}

std::size_t column_after(const std::vector<Entry>& entries) {
  std::size_t longest = 0;
  for (const Entry& entry : entries) {
    longest = std::max(longest, entry.name.size());
  }
  return longest + 4;
}

std::string paragraphs_of(std::string_view text) {
  std::string lines;
  for (const std::string_view paragraph : split(text, "\n")) {
    lines += "\n" + wrap(paragraph, "");
  }
  return lines;
}

// "-h,--help", "--wait TIME" or "ID..."
std::string spelling_of(const CLI::Option& option) {
  if (option.get_positional()) {
    return option.get_name(true) + (option.get_expected_max() > 1 ? "..." : "");
  }
  const std::string name = option.get_name(false, true);
  return option.get_items_expected_max() == 0 ? name : cat(name, " ", option.get_type_name());
}

// CLI11 orders these by their addresses.
std::string sentence_on(const char* relation, const std::set<CLI::Option*>& others) {
  std::vector<std::string> names;
  names.reserve(others.size());
  for (const CLI::Option* other : others) {
    names.push_back(other->get_name());
  }
  std::ranges::sort(names);
  return names.empty() ? "" : cat(". ", relation, " ", join(names, " or "));
}

std::string list_of(const Options& options) {
  std::vector<Entry> entries;
  for (const CLI::Option* option : options) {
    entries.push_back({spelling_of(*option), option->get_description() +
                                                 sentence_on("Needs", option->get_needs()) +
                                                 sentence_on("Not with", option->get_excludes())});
  }
  return list_of(entries, column_after(entries));
}

// Those that every command has, such as --json, are the program's too.
bool is_own(const CLI::App& app, const CLI::Option* option) {
  return app.get_parent() == nullptr ||
         app.get_parent()->get_option_no_throw(option->get_name()) == nullptr;
}

std::string usage_of(const CLI::App& app) {
  const CLI::App* program = app.get_parent();
  std::string line = cat(program == nullptr ? "" : program->get_name() + " ", app.get_name(),
                         program == nullptr ? " [OPTIONS] COMMAND" : " [OPTIONS]");
  for (const CLI::Option* option : app.get_options()) {
    if (option->get_required()) {
      line += " " + spelling_of(*option);
    } else if (option->get_positional()) {
      line += cat(" [", spelling_of(*option), "]");
    }
  }
  return app.get_prefix_command() ? line + " -- COMMAND..." : line;
}

// Each group under its heading, in the order in which they were declared.
std::string commands_of(const CLI::App& app) {
  const std::vector<const CLI::App*> commands = app.get_subcommands({});
  std::vector<Entry> entries;
  entries.reserve(commands.size());
  for (const CLI::App* command : commands) {
    entries.push_back({command->get_name(), command->get_description()});
  }
  std::string text;
  for (std::size_t i = 0; i < commands.size(); ++i) {
    if (i == 0 || commands[i]->get_group() != commands[i - 1]->get_group()) {
      text += cat("\n", commands[i]->get_group(), ":\n");
    }
    text += list_of({entries[i]}, column_after(entries));
  }
  return text;
}

}  // namespace

std::string help_page(const CLI::App& app) {
  const Options arguments = app.get_options([](const auto* one) { return one->get_positional(); });
  Options options = app.get_options([](const auto* one) { return one->nonpositional(); });
  std::stable_partition(options.begin(), options.end(),
                        [&](const auto* one) { return is_own(app, one); });
  return cat(wrap(app.get_description(), ""), "Usage: ", usage_of(app), "\n", commands_of(app),
             arguments.empty() ? "" : "\nArguments:\n", list_of(arguments), "\nOptions:\n",
             list_of(options), paragraphs_of(app.get_footer()));
}

// help2man takes a line that ends in a colon, with an indented one after it, for a heading.
std::string all_help_pages(const CLI::App& program) {
  std::string text = help_page(program);
  for (const CLI::App* command : program.get_subcommands({})) {
    const Options own =
        command->get_options([&](const CLI::Option* one) { return is_own(*command, one); });
    text += cat("\n", program.get_name(), " ", command->get_name(), ":\n",
                wrap(command->get_description(), "  "), own.empty() ? "" : "\n", list_of(own));
    if (command->get_footer() != program.get_footer()) {
      text += paragraphs_of(command->get_footer());
    }
  }
  return text;
}

}  // namespace gpuadmit::cli
