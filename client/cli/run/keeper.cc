#include "client/cli/run/keeper.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/cli/phrases.h"
#include "client/cli/run/notices.h"
#include "client/cli/run/readiness.h"
#include "core/base/check.h"
#include "core/grants/request.h"

namespace gpuadmit::cli {
namespace {

// Whoever reads the command's output must see its end, though the keeper stays.
void detach_from_stdio() {
  const os::Fd null(open("/dev/null", O_RDWR | O_CLOEXEC));
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    dup2(null.get(), fd);
  }
}

}  // namespace

void Keeper::keep(const Report& report) {
  const Result<std::optional<int>> status = run_command();
  if (!status) {
    give_up(status.error(), report);
  } else if (const std::optional<int> own = *status) {
    finish(*own, report);
  } else {
    release(false);
    report(W_EXITCODE(kRecalled, 0));
  }
}

Result<std::optional<int>> Keeper::run_command() {
  GPUADMIT_TRY(check_command());
  do {
    GPUADMIT_ASSIGN(const v1::Grant grant, acquire());
    if (grant.has_recall()) {
      say_in_passing(cat("gpuadmit: ", recalled_for(grant), " before the command has started"));
      continue;
    }
    GPUADMIT_TRY(start(grant));
    const int status = tree_.await_command();
    if (!recall_handler_.value().has_stopped_command()) {
      return std::optional(status);
    }
    tree_.reap_descendants(true);
  } while (requeue());
  return std::optional<int>();
}

Status Keeper::check_command() {
  const Result<v1::GetStatusResponse> status = console_.fresh_status(tree_.start_cancelled());
  GPUADMIT_TRY(launcher_.check_command(status));
  // A name with a placeholder is known only once there is a grant.
  const std::string& program = arguments_.argv.front();
  if (const Status found = os::check_runnable(program); !found && !contains(program, "{")) {
    failure_status_ = exit_status_of_spawn(found.error());
    return found.error();
  }
  return launcher_.make_request(status);
}

Result<v1::Grant> Keeper::acquire() {
  notifier_.waiting();
  GPUADMIT_ASSIGN(const v1::AcquireResponse response, launcher_.acquire());
  if (response.has_refusal()) {
    tell_of_refusal(console_, response);
    failure_status_ = launcher_.request().requeues.empty() ? kRunFailed : kRecalled;
    return Error{ErrorCode::kRefused};
  }
  const v1::Grant& grant = response.grant();
  if (!grant.bound_to_caller()) {
    return failure(ErrorCode::kFailedPrecondition,
                   "that request id already runs a command, under grant ", grant.id());
  }
  grant_id_ = grant.id();
  if (starts_ > 0) {
    say_in_passing(cat("gpuadmit: restart ", starts_, ", under grant ", grant_id_));
  }
  return grant;
}

Status Keeper::start(const v1::Grant& grant) {
  if (const std::string warning = idleness_warning(grant); !warning.empty()) {
    say_in_passing(warning);
  }
  if (starts_ == 0 && launcher_.request().auto_size) {
    say_in_passing(cat("gpuadmit: --mem auto is ", format_size(grant.bytes())));
  }
  notifier_.starting(grant_id_,
                     arguments_.request.gate_timeout.value_or(core::kDefaultGateTimeout));
  GPUADMIT_TRY(make_monitor(grant));
  Monitor& monitor = monitor_.value();
  GPUADMIT_ASSIGN(Launch launch, launcher_.prepare(grant, monitor.limit(), starts_));
  if (const auto url = parse_url(launch.ready_url);
      url && arguments_.ready_url.empty() && answers_ok(*url)) {
    say(cat("gpuadmit: another server answers at ", launch.ready_url,
            ", so the start gate will wait for its timeout",
            arguments_.notify_socket.empty() ? "" : ", and systemd cannot be told when it is ready",
            "; give this one its own --port, or use --ready-url"));
    launch.ready_url.clear();
  }
  if (const Status started = tree_.start(launch.command); !started) {
    failure_status_ = exit_status_of_spawn(started.error());
    return started.error();
  }
  ++starts_;
  monitor.start(launch.ready_url);
  return Done{};
}

Status Keeper::make_monitor(const v1::Grant& grant) {
  std::unique_ptr<LimitServer> limit;
  if (launcher_.preflight().limit_library) {
    GPUADMIT_ASSIGN(limit, LimitServer::create(grant));
  }
  monitor_.reset();
  RecallHandler& handler = recall_handler_.emplace(tree_);
  Monitor::Observer observer{
      .changed = [&handler](const v1::Grant& now) { handler.update(now); },
      .ended = [this, id = grant.id()](const Result<v1::Grant>& last) { tell_of_end(id, last); }};
  if (!arguments_.notify_socket.empty()) {
    observer.ready = [this, id = grant.id()] { notifier_.ready(id); };
  }
  monitor_.emplace(console_, grant, std::move(limit), std::move(observer));
  return Done{};
}

void Keeper::tell_of_end(const std::string& grant_id, const Result<v1::Grant>& last) {
  const bool terminates = has_lost_its_gpu(last) && !arguments_.ignore_faults;
  say_in_passing(cat("gpuadmit: grant ", grant_id, " has ended: ", why_ended(last),
                     terminates                   ? "; sending the command SIGTERM"
                     : last && last->has_recall() ? ""
                                                  : "; the command runs on without one"));
  if (terminates) {
    tree_.terminate_all();
  }
}

// The daemon ends the old grant as it takes the new request, so that its place is never lost.
bool Keeper::requeue() {
  stop_monitor();
  if (!arguments_.requeue || !tree_.prepare_restart()) {
    return false;
  }
  say_in_passing("gpuadmit: the command has stopped, and waits to be restarted");
  launcher_.request().requeues = grant_id_;
  launcher_.request().request_id.clear();
  return true;
}

void Keeper::give_up(const Error& error, const Report& report) {
  const bool holds_recalled_grant = launcher_.request().requeues == grant_id_;
  release(!holds_recalled_grant);
  if (const int signal = tree_.cancelling_signal(); signal != 0) {
    return report(W_EXITCODE(0, signal));
  }
  // A refusal has been shown already, with its arithmetic.
  if (error.code != ErrorCode::kRefused) {
    console_.fail(failure_status_, error.message);
  }
  report(W_EXITCODE(failure_status_, 0));
}

void Keeper::finish(int status, const Report& report) {
  // A signal is how servers and notebooks usually end, and a shell reports one as 128 or more.
  const bool has_failed = WIFEXITED(status) && WEXITSTATUS(status) > 0 && WEXITSTATUS(status) < 128;
  // The wrapper exits with the command, but the grant lasts for as long as anything that it left.
  if (tree_.reap_descendants(false)) {
    detach_from_stdio();
    report(status);
    tree_.reap_descendants(true);
    release(true, has_failed);
  } else {
    release(true, has_failed);
    report(status);
  }
}

void Keeper::stop_monitor() {
  if (monitor_) {
    recall_handler_.value().finish();
    monitor_->finish();
  }
}

// If the daemon is away, it finds this process gone when it returns.
void Keeper::release(bool may_linger, bool has_failed) {
  stop_monitor();
  if (!grant_id_.empty()) {
    std::ignore = console_.daemon.release(
        grant_id_, {.restart_wait = Duration::zero(), .answer_limit = std::chrono::seconds(1)},
        may_linger, has_failed);
  }
}

}  // namespace gpuadmit::cli
