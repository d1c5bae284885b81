// gpuadmit serve: joins the file, the models, their keepers and the server, and obeys signals.
#include <unistd.h>

#include "client/cli/commands.h"
#include "client/cli/console.h"
#include "client/cli/output.pb.h"
#include "client/cli/signals.h"
#include "client/serve/base/log.h"
#include "client/serve/http/server.h"
#include "client/serve/keeper/keeper_process.h"
#include "client/serve/settings/load.h"
#include "core/base/check.h"
#include "os/files.h"
#include "os/procfs.h"

// clang-format off
#include <boost/asio/post.hpp>
// clang-format on

namespace gpuadmit::serve {
namespace {

// How often the host's memory is read. An engine that falls asleep fills it at the speed of PCIe.
constexpr Duration kWhileFallingAsleep{20};
constexpr Duration kWhileAsleep{1000};
// How often it looks whether the last connection has ended.
constexpr Duration kWhileClosing{10};
// For the one call of --check.
constexpr Duration kAnswerLimit{2000};

// Whether less of the host's memory is available than the floor, by default a tenth of all.
bool host_is_short(std::optional<Bytes> floor) {
  const Result<std::string> text = os::read_file("/proc/meminfo");
  const auto bytes = [&](std::string_view key) {
    const std::string_view value = text ? os::field_of(*text, key) : "";
    return parse_integer<Bytes>(value.substr(0, value.find(' '))).value_or(0) * kKiB;
  };
  return bytes("MemAvailable") < floor.value_or(bytes("MemTotal") / 10);
}

// The process ends in run(), so nothing here is ever destroyed.
class Program : Pool::Host {
 public:
  Program(std::string file, std::string socket)
      : file_(std::move(file)), socket_(std::move(socket)) {}

  Status listen(const Settings& settings) {
    return server_.listen(settings.address, settings.port);
  }
  [[noreturn]] void run(Settings settings, const sigset_t& signals);

 private:
  Result<std::unique_ptr<Keeper>> start_keeper(Model& model, const Start& start) override {
    return spawn_keeper(io_, socket_, model, start,
                        [this, name = start.label()](const std::string& line) {
                          log_.write(cat("[", name, "] ", line));
                        });
  }
  void set_alarm(Instant when) override;
  void say(std::string line) override { log_.write("gpuadmit: " + printable(line)); }

  void configure(Settings settings);
  void reload();
  void on_signal(int number);
  void watch_host();
  [[noreturn]] void exit(int status);

  const std::string file_;
  const std::string socket_;
  Log log_;
  asio::io_context io_{1};
  asio::steady_timer alarm_{io_};
  Pool pool_{*this};
  Server server_{io_, pool_};
};

void Program::set_alarm(Instant when) {
  alarm_.expires_at(when);
  alarm_.async_wait([this](const error_code& error) {
    if (error) {
      return;
    }
    pool_.update(now());
    watch_host();
    if (pool_.has_closed() && !server_.has_connections()) {
      exit(cli::kDone);
    }
    if (pool_.is_closing()) {
      pool_.update_at(now() + kWhileClosing);
    }
  });
}

void Program::watch_host() {
  const bool is_filling = pool_.count(Model::State::kFallingAsleep) > 0;
  if (is_filling || pool_.count(Model::State::kAsleep) > 0) {
    if (host_is_short(pool_.settings().host_floor)) {
      pool_.relieve_host(now());
    }
    pool_.update_at(now() + (is_filling ? kWhileFallingAsleep : kWhileAsleep));
  }
}

void Program::configure(Settings settings) {
  for (const std::string& warning : settings.warnings) {
    say("warning: " + warning);
  }
  if (const std::size_t most = most_connections(settings.models.size());
      settings.max_connections > most) {
    say(cat("the limit on open files (ulimit -Hn) allows ", most, " connections, and not ",
            settings.max_connections));
    settings.max_connections = static_cast<std::uint32_t>(most);
  }
  const bool is_ipv6 = cli::contains(settings.address, ":");
  say(cat("serving ", settings.models.size(), settings.models.size() == 1 ? " model" : " models",
          " at http://", is_ipv6 ? cat("[", settings.address, "]") : settings.address, ":",
          settings.port, "/v1"));
  pool_.configure(std::move(settings), now());
}

void Program::reload() {
  Result<Settings> settings = load_settings(file_, Missing::kIsError);
  if (settings &&
      (settings->address != pool_.settings().address || settings->port != pool_.settings().port)) {
    settings = invalid(file_, ": listen: a change needs a restart");
  }
  if (!settings) {
    return log_.write("gpuadmit: the file was not reloaded, and all stays as it was: " +
                      settings.error().message);
  }
  say("the file has been reloaded");
  configure(*std::move(settings));
}

void Program::on_signal(int number) {
  if (number == SIGHUP) {
    if (!pool_.is_closing()) {
      reload();
    }
    return;
  }
  if (pool_.is_closing()) {
    say("stopping now");
    exit(cli::kError);  // each keeper then stops its engine
  }
  say("stopping once the requests have finished; a second signal stops at once");
  server_.stop_listening();
  pool_.close(now());
  pool_.update_at(now());
}

void Program::exit(int status) {
  log_.flush();
  _exit(status);
}

void Program::run(Settings settings, const sigset_t& signals) {
  cli::handle_signals(signals, [this](const siginfo_t& about) {
    asio::post(io_, [this, number = about.si_signo] { on_signal(number); });
  });
  if (!os::exists(socket_)) {
    say(cat("there is no daemon at ", socket_, " yet, and no model can start without one"));
  }
  configure(std::move(settings));
  const auto keeps_running = asio::make_work_guard(io_);
  io_.run();
  exit(cli::kError);
}

// Only a daemon knows what fits, and the file may be checked where none runs.
void warn_of_sizes(Settings& settings, cli::Console& console) {
  const auto status = console.daemon.call(
      v1::GetStatusRequest(), {.restart_wait = Duration::zero(), .answer_limit = kAnswerLimit});
  Bytes most = 0;
  for (int i = 0; status && i < status->devices_size(); ++i) {
    most = std::max<Bytes>(most, status->devices(i).grantable_bytes());
  }
  for (const ModelSettings& model : settings.models) {
    if (most > 0 && model.start.bytes() > most) {
      settings.warnings.push_back(
          cat("models.", model.name, ".mem: ", format_size(model.start.bytes()),
              " can never fit: the most that a GPU here can grant is ", format_size(most)));
    }
  }
}

void show_commands(const Settings& settings, const cli::Console& console) {
  cli::ServeCheckOutput output;
  std::string text;
  for (const std::string& warning : settings.warnings) {
    cli::say("gpuadmit: warning: " + warning);
    output.add_warnings(warning);
  }
  for (const ModelSettings& model : settings.models) {
    cli::ServeCheckOutput::Model& shown = *output.add_models();
    shown.set_name(model.name);
    text += model.name + ":";
    // The values of its variables are often secrets.
    for (const std::string& word : model.start.command()) {
      shown.add_command(word);
      text += " " + printable(cli::shell_quoted(word));
    }
    text += "\n";
  }
  console.show(output, text);
}

}  // namespace
}  // namespace gpuadmit::serve

gpuadmit::Result<int> gpuadmit::cli::serve_models(const Arguments& arguments, Console& console) {
  GPUADMIT_ASSIGN(
      serve::Settings settings,
      serve::load_settings(arguments.config, arguments.dry_run ? serve::Missing::kIsError
                                                               : serve::Missing::kIsWarning));
  if (arguments.dry_run) {
    serve::warn_of_sizes(settings, console);
    serve::show_commands(settings, console);
    return kDone;
  }
  std::signal(SIGCHLD, SIG_DFL);
  // Under nohup too, this is how the file is reloaded.
  std::signal(SIGHUP, SIG_DFL);
  block_signals({SIGPIPE});
  const sigset_t signals = block_signals({SIGTERM, SIGINT, SIGHUP});
  os::occupy_closed_streams();
  static auto& program = *new serve::Program(arguments.config, console.daemon.socket());
  GPUADMIT_TRY(program.listen(settings));
  program.run(std::move(settings), signals);
}
