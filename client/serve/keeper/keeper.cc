// The process that holds one model's grant, and whose descendants are its engine. The daemon
// charges use by process tree, so each model needs one. It stops the engine when its channel ends,
// so a `serve` that is killed leaves no engine behind.
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <cstring>
#include <deque>

#include "client/cli/commands.h"
#include "client/cli/run/launcher.h"
#include "client/cli/run/monitor.h"
#include "client/cli/run/process_tree.h"
#include "client/cli/signals.h"
#include "client/serve/keeper/channel.h"
#include "client/serve/keeper/held_grant.h"
#include "client/serve/keeper/ports.h"
#include "client/serve/settings/engine_command.h"
#include "core/base/check.h"
#include "os/sleep.h"

namespace gpuadmit::serve {
namespace {

using Failure = Report::Failure;
using std::chrono::seconds;

// A model may begin to stop at a recall's deadline, and is late ten seconds after that.
constexpr Duration kTimeToExit = seconds(8);
// What outlives SIGKILL for this long is stuck in the driver. The daemon charges it as an orphan.
constexpr Duration kTimeToDie = seconds(10);
constexpr Duration kDaemonWait = seconds(30);
constexpr Duration kDaemonRetry{100};

struct Task {
  Order order;
  std::stop_token giving_up;  // for a wake
};

Status carry_out(HeldGrant& held, const Task& task) {
  if (task.order.has_offer()) {
    held.offer(task.order.offer());
  } else if (task.order.busy()) {
    held.say_busy();
  } else if (task.order.wake()) {
    const Status woken = held.wake(task.giving_up);
    return woken ? woken : prefixed("it could not wake", woken.error());
  } else if (const Status asleep = held.sleep(task.order.sleep()); !asleep) {
    return prefixed("it could not sleep", asleep.error());
  }
  return Done{};
}

// The process ends in run(), so its threads are never joined.
class ModelKeeper {
 public:
  ModelKeeper(const std::string& socket, int channel, Start start)
      : channel_(channel), start_(std::move(start)), console_(socket, false) {}

  [[noreturn]] void run();
  void fail(Failure::Kind kind, const std::string& message);

 private:
  Result<v1::GetStatusResponse> await_daemon();
  Result<v1::Grant> acquire();
  Status launch(const v1::Grant& grant);
  void run_engine();
  void grant_ended(const Result<v1::Grant>& last);
  void read_orders();
  void carry_out_orders();
  void stop();

  const int channel_;
  const Start start_;
  const cli::Arguments arguments_ = arguments_of(start_);
  cli::Console console_;
  cli::ProcessTree tree_;
  std::stop_source stopping_;
  std::atomic<bool> has_failed_ = false;
  cli::Launcher launcher_{arguments_, console_, stopping_.get_token()};
  std::string grant_id_;
  Failure::Kind kind_of_refusal_ = Failure::NO_MEMORY;
  std::optional<HeldGrant> held_;
  std::optional<cli::Monitor> monitor_;

  std::mutex mutex_;
  std::condition_variable_any has_task_;
  std::deque<Task> tasks_;
};

void ModelKeeper::stop() {
  if (!stopping_.request_stop()) {
    return;
  }
  tree_.cancel_start(SIGTERM);
  tree_.terminate_all();
  std::thread([this] {
    os::sleep_for(kTimeToExit);
    tree_.kill_all();
    os::sleep_for(kTimeToDie);
    _exit(1);
  }).detach();
}

// Only the first failure is reported, since the later ones follow from stopping.
void ModelKeeper::fail(Failure::Kind kind, const std::string& message) {
  if (!stopping_.stop_requested() && !has_failed_.exchange(true)) {
    Report report;
    report.mutable_failure()->set_kind(kind);
    report.mutable_failure()->set_message(message);
    send_on(channel_, report);
  }
  stop();
}

Result<v1::GetStatusResponse> ModelKeeper::await_daemon() {
  const std::stop_token stop = stopping_.get_token();
  for (Duration waited{};; waited += kDaemonRetry) {
    auto status = console_.daemon.call(v1::GetStatusRequest(), {stop});
    if (status || status.error().code != ErrorCode::kNoDaemon || waited >= kDaemonWait ||
        !os::sleep_for(kDaemonRetry, stop)) {
      return status;
    }
  }
}

Result<v1::Grant> ModelKeeper::acquire() {
  // Nobody is recalled for a command that cannot run.
  GPUADMIT_TRY(os::check_runnable(arguments_.argv.front()));
  const Result<v1::GetStatusResponse> status = await_daemon();
  GPUADMIT_TRY(launcher_.check_command(status));
  GPUADMIT_TRY(launcher_.make_request(status));
  AcquireRequest& request = launcher_.request();
  if (request.gate) {
    request.gate_timeout = Duration(start_.start_timeout_ms());
  }
  request.wait = start_.only_if_free() ? Duration::zero() : kForever;
  GPUADMIT_ASSIGN(const v1::AcquireResponse response, launcher_.acquire());
  if (response.has_refusal()) {
    kind_of_refusal_ =
        response.refusal().waiting_can_help() ? Failure::NO_MEMORY : Failure::NEVER_FITS;
    return failure(ErrorCode::kRefused, "refused: ", printable(response.refusal().message()));
  }
  grant_id_ = response.grant().id();
  return response.grant();
}

void ModelKeeper::grant_ended(const Result<v1::Grant>& last) {
  if (cli::has_lost_its_gpu(last)) {
    return fail(Failure::GPU, cli::why_ended(last));
  }
  Report report;
  report.set_grant_ended(cli::why_ended(last));
  send_on(channel_, report);
}

Status ModelKeeper::launch(const v1::Grant& grant) {
  std::unique_ptr<cli::LimitServer> limit;
  if (launcher_.preflight().limit_library) {
    GPUADMIT_ASSIGN(limit, cli::LimitServer::create(grant));
  }
  HeldGrant& held =
      held_.emplace(console_, start_, launcher_.request(), grant, limit != nullptr,
                    stopping_.get_token(), [this](const Report& one) { send_on(channel_, one); });
  cli::Monitor& monitor = monitor_.emplace(
      console_, grant, std::move(limit),
      cli::Monitor::Observer{[&held](const v1::Grant& now) { held.follow(now); },
                             [this](const Result<v1::Grant>& last) { grant_ended(last); }});
  GPUADMIT_ASSIGN(const cli::Launch launch, launcher_.prepare(grant, monitor.limit()));
  send_on(channel_, granted_report(grant));
  GPUADMIT_TRY(tree_.start(launch.command));
  monitor.start("");
  std::thread([this] { carry_out_orders(); }).detach();
  return Done{};
}

void ModelKeeper::run_engine() {
  const Result<v1::Grant> grant = acquire();
  if (!grant) {
    const ErrorCode code = grant.error().code;
    return fail(start_.only_if_free()          ? Failure::START_AFRESH
                : code == ErrorCode::kRefused  ? kind_of_refusal_
                : code == ErrorCode::kNoDaemon ? Failure::NO_DAEMON
                                               : Failure::ENGINE,
                grant.error().message);
  }
  // The port was free before the wait for memory, which may have been long.
  if (is_listened_on("127.0.0.1", start_.port())) {
    return fail(Failure::START_AFRESH, cat("port ", start_.port(), " has been taken meanwhile"));
  }
  if (const Status launched = launch(*grant); !launched) {
    return fail(Failure::ENGINE, launched.error().message);
  }
  const int status = tree_.await_command();
  fail(Failure::ENGINE,
       WIFSIGNALED(status)
           ? cat("its engine was killed by signal ", WTERMSIG(status), " (",
                 strsignal(WTERMSIG(status)), ")")
           : cat("its engine has exited with status ", WEXITSTATUS(status),
                 status == 0 ? "; a script must not leave its engine in the background" : ""));
  tree_.reap_descendants(true);
}

void ModelKeeper::carry_out_orders() {
  HeldGrant& held = held_.value();
  if (const Status ready = held.start(); !ready) {
    return fail(Failure::ENGINE, ready.error().message);
  }
  std::unique_lock lock(mutex_);
  while (has_task_.wait(lock, stopping_.get_token(), [this] { return !tasks_.empty(); })) {
    const Task task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    if (const Status done = carry_out(held, task); !done) {
      return fail(Failure::START_AFRESH, done.error().message);
    }
    lock.lock();
  }
}

void ModelKeeper::read_orders() {
  std::stop_source waking;
  while (std::optional<Order> order = receive_on<Order>(channel_)) {
    if (order->stay_asleep()) {
      std::exchange(waking, {}).request_stop();
      continue;
    }
    // While the daemon is away, only the last offer counts, and one "busy" before it.
    const std::scoped_lock lock(mutex_);
    if (!tasks_.empty() && tasks_.back().order.has_offer() &&
        (order->has_offer() || order->busy())) {
      tasks_.pop_back();
    }
    if (tasks_.empty() || !tasks_.back().order.busy() || !order->busy()) {
      tasks_.push_back({*std::move(order), waking.get_token()});
    }
    has_task_.notify_one();
  }
  stop();
}

void ModelKeeper::run() {
  std::thread([this] { read_orders(); }).detach();
  run_engine();
  if (monitor_) {
    monitor_->finish();
  }
  // If the daemon is away, it finds this process gone when it returns.
  if (!grant_id_.empty()) {
    std::ignore = console_.daemon.release(
        grant_id_, {.restart_wait = Duration::zero(), .answer_limit = seconds(1)});
  }
  _exit(0);
}

}  // namespace
}  // namespace gpuadmit::serve

void gpuadmit::cli::keep_model(const std::string& socket) {
  prctl(PR_SET_NAME, kModelKeeper);
  block_signals({SIGPIPE});
  const sigset_t signals = block_signals({SIGTERM, SIGINT, SIGHUP});
  // Asio opens its sockets without close-on-exec, and an engine must hold none of them.
  close_range(STDERR_FILENO + 1, ~0U, 0);
  const int channel = fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  dup2(os::Fd(open("/dev/null", O_RDONLY | O_CLOEXEC)).get(), STDIN_FILENO);
  const auto first = serve::receive_on<serve::Order>(channel);
  if (!first) {
    _exit(kUsage);
  }
  serve::ModelKeeper keeper(socket, channel, first->start());
  handle_signals(signals, [&keeper](const siginfo_t& about) {
    keeper.fail(serve::Failure::ENGINE, cat("its keeper has had signal ", about.si_signo));
  });
  keeper.run();
}
