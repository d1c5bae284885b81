#include "client/cli/command_table.h"

#include "client/cli/commands.h"
#include "client/cli/values.h"
#include "core/base/check.h"
#include "os/files.h"
#include "os/paths.h"
#include "version.h"

namespace gpuadmit::cli {
namespace {

using Command = decltype(Arguments::command);

void add_common_options(CLI::App& app, Arguments& arguments) {
  app.add_option(
         "--socket", arguments.socket,
         cat("Default: GPUADMIT_SOCKET, or ", os::kDefaultSocket, ", or that of gpuadmitd --user"))
      ->type_name("PATH");
  app.add_flag("--json", arguments.json, "Print one JSON object");
}

// One command, to which options are added.
class Subcommand {
 public:
  explicit Subcommand(CLI::App& app) : app_(app) {}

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

// The commands that --help lists under one heading.
struct Group {
  CLI::App& program;
  Arguments& arguments;
  const char* heading;

  Subcommand add(const char* name, Command perform, const char* help) {
    CLI::App& app = *program.add_subcommand(name, help)->group(heading);
    app.callback([&chosen = arguments.command, perform] { chosen = perform; });
    add_common_options(app, arguments);
    return Subcommand(app);
  }
  Subcommand add_on_grant(const char* name, Command perform, const char* help) {
    Subcommand command = add(name, perform, help);
    command.value("ID", "", arguments.grant_id, parse_text, "The grant, such as 3-17")->required();
    return command;
  }
  Subcommand add_on_device(const char* name, Command perform, const char* help) {
    Subcommand command = add(name, perform, help);
    command
        .value("DEVICE", "", arguments.device, parse_text,
               "An ordinal, a UUID or its start, or a PCI address")
        ->required();
    return command;
  }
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

void add_run(Group& group, Arguments& arguments) {
  Subcommand command =
      group.add("run", run, "Wait for GPU memory, and run a command inside its grant");
  add_request(command, arguments, "forever");
  command.app().add_flag_callback(
      "--enforce", [&arguments] { arguments.enforce = true; },
      "Show the command a GPU the size of its grant, and hold it to that");
  command.app()
      .add_flag_callback(
          "--no-enforce", [&arguments] { arguments.enforce = false; },
          "Set no limit, though the daemon's config enforces by default")
      ->excludes("--enforce");
  command.value("--engine", "NAME", arguments.engine, parse_text,
                "Such as vllm or llama.cpp, or none. Default: recognised from the command");
  command.value("--ready-url", "URL", arguments.ready_url, parse_text,
                "Start through the gate, and leave it when this answers 2xx");
  command.flag("--ignore-faults", arguments.ignore_faults, "Send no SIGTERM when its GPU fails");
  command.flag("--requeue", arguments.requeue,
               "After a recall, wait again and restart the command");
  arguments.notify_socket = os::environment_variable("NOTIFY_SOCKET");
  command.app().add_flag_callback(
      "--no-notify", [&arguments] { arguments.notify_socket.clear(); },
      "Leave it to the command to tell systemd that it is ready");
  command.app().prefix_command()->footer(
      "In COMMAND, {bytes}, {mib}, {fraction} and {lane} stand for the grant's figures.\n"
      "A recall sends the command SIGTERM, and SIGKILL after its grace.\n"
      "Exit status: the command's own, or 75 recalled, 125 refused or failed, 126 cannot be "
      "executed, 127 not found.");
}

void add_job_commands(CLI::App& program, Arguments& arguments) {
  Group group{program, arguments, "For people who run jobs"};
  add_run(group, arguments);
  Subcommand serve =
      group.add("serve", serve_models, "Serve more models than fit, behind one OpenAI endpoint");
  serve.value("MODELS.toml", "", arguments.config, parse_text, "The models")->required();
  serve.flag("--check", arguments.dry_run, "Check the file, show each command, and start nothing");
  serve.app().footer(
      "SIGHUP rereads the file. SIGTERM lets requests finish, and a second does not.");
  group.add("cancel", cancel, "Take waiters from the queue")
      .app()
      .add_option("ID", arguments.waiter_ids, "Each waiter, such as w3-17")
      ->required();
  group.add_on_grant("recall", recall, "Ask a grant's holder to stop within its grace");
}

void add_holder_commands(CLI::App& program, Arguments& arguments) {
  Group group{program, arguments, "For scripts that hold a grant themselves"};
  Subcommand ask = group.add("acquire", acquire,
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
  group.add_on_grant("release", release, "End a grant");
  group.add_on_grant("renew", renew, "Start a grant's lease again")
      .value("--ttl", "TIME", arguments.ttl, parse_span, "A new length for the lease");
  Subcommand change = group.add_on_grant("resize", resize, "Shrink or grow a grant");
  change.value("SIZE", "", arguments.size, parse_request_size, "Its new size on each GPU")
      ->required();
  change.value("--wait", "TIME", arguments.wait, parse_wait,
               "How long growth may wait, such as 10m or forever. Default: 0");
  Subcommand offer = group.add_on_grant(
      "idle", idle, "Offer a grant's memory to waiters of its priority or higher");
  offer.value("--keep", "SIZE", arguments.keep_bytes, parse_keep,
              "The size to which it would shrink. Default: it would end");
  offer.flag("--can-stop", arguments.can_stop, "With --keep: it would also end, if need be");
  offer.value("--worth", "N", arguments.worth, parse_worth,
              "Within a priority, the lowest is recalled first. Default: 0");
  group.add_on_grant("busy", busy, "Take back the offer of `idle`, which declines a recall");
  group.add_on_grant("ready", ready, "Let the next grant through the start gate");
}

void add_reading_commands(CLI::App& program, Arguments& arguments) {
  Group group{program, arguments, "For anyone who looks at the host"};
  Subcommand status =
      group.add("status", show_status, "Show each GPU's memory, its holders and the queue");
  status.flag("--watch", arguments.watch, "Refresh each second");
  status.flag("--mine", arguments.mine, "Only your own holders and waiters");
  Subcommand grants = group.add("grants", show_grants, "List the grants and the waiters");
  grants.flag("--mine", arguments.mine, "Only your own");
  grants.app().footer("PID is left out where that saves a row from taking a second line.");
  Subcommand usage =
      group.add("usage", show_usage, "Show GiB-hours granted and used, and the time waited");
  usage.value("--since", "TIME", arguments.since, parse_span,
              "Only the hours of the last TIME, such as 7d. Default: all that are kept");
  usage.value("--by", "WHAT", arguments.by, parse_text, "user, label or device. Default: user");
  usage.flag("--mine", arguments.mine, "Only your own");
  usage.flag("--csv", arguments.csv, "Print it for a spreadsheet");
  Subcommand events =
      group.add("events", show_events, "Show what happened, and who had the memory");
  events.value("--device", "DEVICE", arguments.device, parse_text, "Only this GPU's");
  events.value("--since", "TIME", arguments.since, parse_span,
               "Only those of the last TIME, such as 2h");
  events.value("--last", "N", arguments.last, kParsePositive, "Only the newest N");
  events.flag("--follow", arguments.follow, "Show the newest ten, and then new ones as they come");
  Subcommand records =
      group.add("records", show_records, "Show each GPU's capacity, as recorded at its start");
  records.value("DEVICE", "", arguments.device, parse_text, "Only this GPU's");
  records.flag("--all", arguments.all, "Those of earlier generations too");
  group.add("doctor", doctor, "Check the daemon, driver, config and classes")
      .value("--config", "FILE", arguments.config, parse_text,
             "Default: the one that the daemon read");
}

void add_admin_commands(CLI::App& program, Arguments& arguments) {
  Group group{program, arguments, "For admins"};
  group.add("reload", reload, "Make the daemon apply its config anew");
  group.add_on_device("drain", drain, "Stop new grants on a GPU");
  group.add_on_device("resume", resume, "End a drain")
      .flag("--clear-fault", arguments.clear_fault, "Also clear a fault known only from an Xid");
  Subcommand command =
      group.add_on_device("reset", reset, "Drain a GPU, wait until it is idle, and reset it");
  command.value("--wait", "TIME", arguments.wait, parse_wait,
                "How long to wait for that. Default: forever");
  command.value("--nvidia-smi", "PATH", arguments.nvidia_smi, parse_text,
                "Default: the one on PATH");
  Subcommand measure = group.add_on_device(
      "calibrate", calibrate, "Measure the driver's terms on a GPU, and print a class file");
  measure.value("--wait", "TIME", arguments.wait, parse_wait,
                "How long to wait for the GPU to be idle. Default: forever");
  measure.flag("--write", arguments.write, "Install the file in the daemon's class_dir too");
  measure.app()
      .add_flag("--force", arguments.force, "Replace the file that is there")
      ->needs("--write");
  group.add("detach", detach, "Make the daemon close every driver handle");
  group.add("attach", attach, "Make the daemon open the driver again")
      .devices("--was-reset", arguments.was_reset, "This GPU was reset meanwhile; may be repeated");
}

}  // namespace

void declare_commands(CLI::App& program, Arguments& arguments) {
  program.name("gpuadmit");
  program.description("Asks gpuadmitd for GPU memory, and shows who holds what.");
  program.set_help_flag("-h,--help", "Print this help");
  program.set_help_all_flag("--help-all", "Print the help of every command");
  program.set_version_flag("--version", cat("gpuadmit ", kVersion), "Print the version");
  // Each command that has no footer of its own inherits this one.
  program.footer(
      "Exit status: 0 done, 1 error, 2 usage, 3 refused for now, 4 can never fit, 5 no daemon.");
  program.require_subcommand(1);
  add_common_options(program, arguments);
  add_job_commands(program, arguments);
  add_holder_commands(program, arguments);
  add_reading_commands(program, arguments);
  add_admin_commands(program, arguments);
}

}  // namespace gpuadmit::cli
