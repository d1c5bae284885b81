#include "client/cli/arguments.h"

#include <CLI/CLI.hpp>
#include <algorithm>

#include "client/cli/commands.h"
#include "client/cli/console.h"
#include "client/cli/run/label.h"
#include "client/cli/values.h"
#include "core/base/check.h"
#include "os/paths.h"
#include "version.h"

namespace gpuadmit::cli {
namespace {

using Command = decltype(Arguments::command);

// One subcommand, to which options are added.
class Subcommand {
 public:
  Subcommand(CLI::App& parent, Arguments& arguments, const char* name, Command command,
             const char* help)
      : app_(*parent.add_subcommand(name, help)) {
    app_.callback([&arguments, command] { arguments.command = command; });
    add_common(app_, arguments);
  }

  static void add_common(CLI::App& app, Arguments& arguments) {
    app.add_option("--socket", arguments.socket,
                   cat("Default: GPUADMIT_SOCKET, or ", os::kDefaultSocket,
                       ", or that of gpuadmitd --user"))
        ->type_name("PATH");
    app.add_flag("--json", arguments.json, "Print one JSON object");
  }

  CLI::Option* custom(const std::string& name, const char* type, const std::string& help,
                      std::function<Status(const std::string&)> read) {
    const auto each = [name, read = std::move(read)](const std::string& text) {
      if (const Status done = read(text); !done) {
        throw CLI::ValidationError(name, done.error().message);
      }
    };
    return app_.add_option_function<std::string>(name, each, help)->type_name(type);
  }
  template <class Target, class Value>
  CLI::Option* value(const std::string& name, const char* type, Target& target,
                     Result<Value> (*parse)(std::string_view), const std::string& help) {
    return custom(name, type, help, [&target, parse](const std::string& text) -> Status {
      GPUADMIT_ASSIGN(target, parse(text));
      return Done{};
    });
  }
  void devices(const char* name, std::vector<std::string>& target, const char* help) {
    app_.add_option(name, target, help)
        ->type_name("DEVICE")
        ->delimiter(',')
        ->allow_extra_args(false);
  }
  void flag(const char* name, bool& target, const char* help) { app_.add_flag(name, target, help); }
  CLI::App& app() { return app_; }

 private:
  CLI::App& app_;
};

void add_request(Subcommand& command, Arguments& arguments, const char* default_wait) {
  AcquireRequest& request = arguments.request;
  command
      .custom(
          "--mem", "SIZE[..SIZE]",
          "On each GPU: 20GiB, 50%, all or auto. Of a range, such as 8GiB.., the most that fits",
          [&request](const std::string& text) { return parse_memory(text, request); })
      ->required();
  command.devices("--device", request.devices, "Choose only from these GPUs; may be repeated");
  command.value("--gpus", "N", request.gpu_count, kParsePositive, "How many GPUs, all or none");
  command.value("--wait", "TIME", arguments.wait, parse_wait,
                cat("Such as 10m, 0 or forever; covers the gate too. Default: ", default_wait));
  command
      .value("--priority", "N", request.priority,
             parse_count<std::int32_t, std::numeric_limits<std::int32_t>::min()>,
             "Higher goes first in the queue. Default: 0, or -1 with --preemptible")
      ->each([&request](const std::string& /*text*/) { request.explicit_priority = true; });
  command.flag("--preemptible", request.preemptible, "Yield to waiters of a higher priority");
  command.value("--grace", "TIME", request.grace, parse_duration,
                "How long it needs to yield after a recall. Default: 30s");
  command.value("--linger", "TIME", request.linger, parse_duration,
                "Keep the memory so long after the exit, for your next request with this label");
  command.value("--max-time", "TIME", request.max_time, parse_time_limit,
                "Be recalled so long after the grant. Default: as the daemon's config says");
  command.value("--yield-when-idle", "TIME", request.yield_when_idle, parse_span,
                "Offer the memory to waiters once it has not used the GPU for so long");
  command.value("--label", "TEXT", request.label, parse_text, "Shown beside the grant");
  command.value("--request-id", "ID", request.request_id, parse_text,
                "Makes the request safe to repeat: one id never grants twice");
  command.value("--processes", "N", request.processes, parse_count<std::uint32_t, 0>,
                "Processes that will each make a CUDA context on a GPU. Default: 1");
  command.value("--streams", "N", request.streams, kParsePositive,
                "CUDA streams to declare. Default: 1");
  command.value("--min-capability", "X.Y", request.min_capability, parse_capability,
                "The least compute capability");
  command.flag("--pack", request.pack, "Take the fullest GPU that fits, not the emptiest");
  command.app()
      .add_flag("--spread", request.spread, "Take the emptiest, though the daemon's config packs")
      ->excludes("--pack");
  command.flag("--gate", request.gate, "Wait until no other gated grant is starting on the GPUs");
  command.value("--gate-timeout", "TIME", request.gate_timeout, parse_span,
                "How long it may hold the gate. Default: 15m");
  command.flag("--dry-run", arguments.dry_run, "Show what would happen now, and take nothing");
}

void add_reading_commands(CLI::App& app, Arguments& arguments) {
  Subcommand status(app, arguments, "status", show_status,
                    "Show each GPU's memory, its holders and the queue");
  status.flag("--watch", arguments.watch, "Refresh each second");
  status.flag("--mine", arguments.mine, "Only your own holders and waiters");
  Subcommand records(app, arguments, "records", show_records, "Show the startup records");
  records.value("DEVICE", "", arguments.device, parse_text, "Only this GPU's");
  records.flag("--all", arguments.all, "Those of earlier generations too");
  Subcommand(app, arguments, "grants", show_grants, "List the grants and the waiters")
      .flag("--mine", arguments.mine, "Only your own");
  Subcommand usage(app, arguments, "usage", show_usage,
                   "Show GiB-hours granted and used, and the time waited");
  usage.value("--since", "TIME", arguments.since, parse_span,
              "Only the hours of the last TIME, such as 7d. Default: all that are kept");
  usage.value("--by", "WHAT", arguments.by, parse_text, "user, label or device. Default: user");
  usage.flag("--mine", arguments.mine, "Only your own");
  usage.flag("--csv", arguments.csv, "Print it for a spreadsheet");
  Subcommand events(app, arguments, "events", show_events,
                    "Show what happened, and who had the memory");
  events.value("--device", "DEVICE", arguments.device, parse_text, "Only this GPU's");
  events.value("--since", "TIME", arguments.since, parse_span,
               "Only those of the last TIME, such as 2h");
  events.value("--last", "N", arguments.last, kParsePositive, "Only the newest N");
  events.flag("--follow", arguments.follow, "Show the newest ten, and then new ones as they come");
  Subcommand(app, arguments, "doctor", doctor, "Check the daemon, driver, config and classes")
      .value("--config", "FILE", arguments.config, parse_text,
             "Default: the one that the daemon read");
}

void add_grant_commands(CLI::App& app, Arguments& arguments) {
  Subcommand ask(app, arguments, "acquire", acquire,
                 "Ask for memory for the calling shell, and print the grant's id");
  add_request(ask, arguments, "0");
  ask.value("--pid", "PID", arguments.request.pid, kParsePositive,
            "Bind it to this process, adopting what that already uses");
  ask.value("--cgroup", "PATH", arguments.request.cgroup, parse_text,
            "Bind it to this cgroup's processes, until the cgroup is removed")
      ->excludes("--pid");
  ask.app()
      .add_option("--pod", arguments.request.pods,
                  "Bind it to this Kubernetes pod, until it is released; may be repeated")
      ->type_name("UID")
      ->allow_extra_args(false)
      ->excludes("--pid", "--cgroup");
  ask.value("--ttl", "TIME", arguments.request.ttl, parse_span,
            "A lease. Without --pid, --cgroup or --pod, the grant ends when the lease does");

  Subcommand wrap(app, arguments, "run", run,
                  "Run a command inside a grant: run --mem SIZE -- COMMAND...");
  add_request(wrap, arguments, "forever");
  wrap.app().add_flag_callback(
      "--enforce", [&arguments] { arguments.enforce = true; },
      "Show the command a GPU the size of its grant, and hold it to that");
  wrap.app()
      .add_flag_callback(
          "--no-enforce", [&arguments] { arguments.enforce = false; },
          "Do not, though the daemon's config makes that the default")
      ->excludes("--enforce");
  wrap.value("--engine", "NAME", arguments.engine, parse_text,
             "Such as vllm or llama.cpp, or none. Default: recognised from the command");
  wrap.value("--ready-url", "URL", arguments.ready_url, parse_text,
             "Start through the gate, and leave it when this answers 2xx");
  wrap.flag("--ignore-faults", arguments.ignore_faults, "Send no SIGTERM when its GPU fails");
  wrap.flag("--requeue", arguments.requeue, "After a recall, wait again and restart the command");
  arguments.notify_socket = os::environment_variable("NOTIFY_SOCKET");
  wrap.app().add_flag_callback(
      "--no-notify", [&arguments] { arguments.notify_socket.clear(); },
      "Leave it to the command to tell systemd that it is ready");
  wrap.app().prefix_command()->footer(
      "In COMMAND, {bytes}, {mib}, {fraction} and {lane} stand for the grant's figures.\n"
      "A recall sends the command SIGTERM, and SIGKILL after its grace. The exit status is then "
      "75.");

  const auto on_grant = [&](const char* name, Command perform, const char* help) {
    Subcommand command(app, arguments, name, perform, help);
    command.value("ID", "", arguments.grant_id, parse_text, "The grant, such as 3-17")->required();
    return command;
  };
  on_grant("release", release, "End a grant");
  on_grant("recall", recall, "Ask a grant's holder to stop within its grace");
  Subcommand(app, arguments, "cancel", cancel, "Take waiters from the queue")
      .app()
      .add_option("ID", arguments.waiter_ids, "Each waiter, such as w3-17")
      ->type_name("")
      ->required();
  on_grant("renew", renew, "Start a grant's lease again")
      .value("--ttl", "TIME", arguments.ttl, parse_span, "A new length for the lease");
  Subcommand change = on_grant("resize", resize, "Shrink or grow a grant");
  change.value("SIZE", "", arguments.size, parse_request_size, "Its new size on each GPU")
      ->required();
  change.value("--wait", "TIME", arguments.wait, parse_wait,
               "How long growth may wait, such as 10m or forever. Default: 0");
  Subcommand offer =
      on_grant("idle", idle, "Offer a grant's memory to waiters of its priority or higher");
  offer.value("--keep", "SIZE", arguments.keep_bytes, parse_keep,
              "The size to which it would shrink. Default: it would end");
  offer.flag("--can-stop", arguments.can_stop, "With --keep: it would also end, if need be");
  offer.value("--worth", "N", arguments.worth, parse_worth,
              "Within a priority, the lowest is recalled first. Default: 0");
  on_grant("busy", busy, "Take that offer back, which declines a recall");
  on_grant("ready", ready, "Let the next grant through the start gate");
}

void add_admin_commands(CLI::App& app, Arguments& arguments) {
  const auto on_device = [&](const char* name, Command perform, const char* help) {
    Subcommand command(app, arguments, name, perform, help);
    command
        .value("DEVICE", "", arguments.device, parse_text,
               "An ordinal, a UUID or its start, or a PCI address")
        ->required();
    return command;
  };
  on_device("drain", drain, "Stop new grants on a GPU");
  on_device("resume", resume, "End a drain")
      .flag("--clear-fault", arguments.clear_fault, "Also clear a fault known only from an Xid");
  Subcommand command =
      on_device("reset", reset, "Drain a GPU, wait until it is idle, and reset it");
  command.value("--wait", "TIME", arguments.wait, parse_wait,
                "How long to wait for that. Default: forever");
  command.value("--nvidia-smi", "PATH", arguments.nvidia_smi, parse_text,
                "Default: the one on PATH");
  Subcommand measure = on_device("calibrate", calibrate,
                                 "Measure the driver's terms on a GPU, and print a class file");
  measure.value("--wait", "TIME", arguments.wait, parse_wait,
                "How long to wait for the GPU to be idle. Default: forever");
  measure.flag("--write", arguments.write, "Install the file in the daemon's class_dir too");
  measure.app()
      .add_flag("--force", arguments.force, "Replace the file that is there")
      ->needs("--write");
  std::ignore =
      Subcommand(app, arguments, "reload", reload, "Make the daemon apply its config anew");
  std::ignore =
      Subcommand(app, arguments, "detach", detach, "Make the daemon close every driver handle");
  Subcommand(app, arguments, "attach", attach, "Make the daemon open the driver again")
      .devices("--was-reset", arguments.was_reset, "This GPU was reset meanwhile; may be repeated");
}

void add_serve(CLI::App& app, Arguments& arguments) {
  Subcommand command(app, arguments, "serve", serve_models,
                     "Serve more models than fit, behind one OpenAI endpoint");
  command.value("MODELS.toml", "", arguments.config, parse_text, "The models")->required();
  command.flag("--check", arguments.dry_run,
               "Check the file, show each command, and start nothing");
  command.app().footer(
      "SIGHUP rereads the file. SIGTERM lets requests finish, and a second does not.");
}

// The man page is made from this, so each command has a heading as help2man knows them.
void print_all_help(const CLI::App& top) {
  const CLI::Formatter formatter;
  print(formatter.make_help(&top, top.get_name(), CLI::AppFormatMode::Normal));
  for (const CLI::App* command : top.get_subcommands({})) {
    print(cat("\ngpuadmit ", command->get_name(), ":\n  ", command->get_description(), "\n\n"));
    for (const CLI::Option* option : command->get_options()) {
      if (top.get_option_no_throw(option->get_name()) == nullptr) {
        print(formatter.make_option(option, option->get_positional()));
      }
    }
    print(command->get_footer() == top.get_footer() ? "" : cat("\n", command->get_footer(), "\n"));
  }
}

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

}  // namespace

Result<Arguments, int> parse_arguments(std::vector<std::string> words) {
  Arguments arguments{.request = {.processes = 1}};
  CLI::App app("Asks gpuadmitd for GPU memory, and shows who holds what.", "gpuadmit");
  app.set_version_flag("--version", cat("gpuadmit ", kVersion));
  app.set_help_all_flag("--help-all", "Print the help of every command");
  app.footer(
      "Exit status: 0 done, 1 error, 2 usage, 3 refused for now, 4 can never fit, 5 no daemon.");
  app.require_subcommand(1);
  Subcommand::add_common(app, arguments);
  add_reading_commands(app, arguments);
  add_grant_commands(app, arguments);
  add_serve(app, arguments);
  add_admin_commands(app, arguments);

  const auto dashes = std::ranges::find(words, "--");
  const std::vector<std::string> after_dashes(dashes, words.end());
  std::vector<std::string> reversed(std::make_reverse_iterator(dashes), words.rend());
  const CLI::App& wrap = *app.get_subcommand("run");
  try {
    app.parse(reversed);
    arguments.is_run = wrap.parsed();
    arguments.argv = wrap.remaining();
    const bool has_own_start = !arguments.argv.empty();
    if (has_own_start && arguments.argv.front().starts_with('-')) {
      throw CLI::ExtrasError({arguments.argv.front()});
    }
    if (!after_dashes.empty()) {
      arguments.argv.insert(arguments.argv.end(), after_dashes.begin() + (has_own_start ? 0 : 1),
                            after_dashes.end());
    }
    if (arguments.is_run == arguments.argv.empty()) {
      throw CLI::ValidationError(arguments.is_run ? "the command to run is missing"
                                                  : "only `run` takes a command after --");
    }
    if (arguments.request.auto_size && arguments.request.label.empty()) {
      throw CLI::ValidationError(
          "--mem", cat("auto learns from your earlier runs with the same label, so add --label ",
                       arguments.is_run ? shell_quoted(default_label(arguments.argv)) : "NAME"));
    }
  } catch (const CLI::CallForAllHelp&) {
    print_all_help(app);
    return kDone;
  } catch (const CLI::Success& done) {
    return app.exit(done);
  } catch (const CLI::ParseError& error) {
    const int status = wrap.parsed() ? kRunFailed : kUsage;
    const bool json = std::find(words.begin(), dashes, "--json") != dashes;
    Console("", json).fail(status, printable(explain(app, error.what())));
    return status;
  }
  arguments.request.gate = arguments.request.gate || arguments.request.gate_timeout;
  return arguments;
}

}  // namespace gpuadmit::cli
