#include "client/cli/run/keeper.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/cli/commands.h"
#include "client/cli/output.pb.h"
#include "client/cli/phrases.h"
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

Result<std::optional<v1::Grant>> Keeper::acquire() {
  GPUADMIT_ASSIGN(const auto response, launcher_.acquire());
  if (!response.has_refusal()) {
    return std::optional(response.grant());
  }
  std::ignore = console_.refuse(response, response.refusal());
  if (response.refusal().reason() == v1::Refusal::WOULD_DEADLOCK && !console_.json) {
    say("Run the command without `gpuadmit run` to share the enclosing grant, lower\n"
        "either --mem, or give --wait if that grant will shrink or be released.");
  }
  return std::optional<v1::Grant>();
}

Result<int> Keeper::dry_run() {
  const Result<v1::GetStatusResponse> status = console_.fresh_status();
  GPUADMIT_TRY(launcher_.check_command(status));
  GPUADMIT_TRY(launcher_.make_request(status));
  GPUADMIT_ASSIGN(const std::optional<v1::Grant> granted, acquire());
  if (!granted) {
    return kRunFailed;
  }
  GPUADMIT_ASSIGN(const Launch launch, launcher_.prepare(*granted, nullptr));
  DryRunOutput output;
  *output.mutable_grant() = *granted;
  std::string text;
  for (const auto& [name, value] : launch.command.environment) {
    (*output.mutable_environment())[name] = value.value_or("");
    text += cat(name, "=", shell_quoted(value.value_or("")), " \\\n");
  }
  for (const std::string& word : launch.command.arguments) {
    text += cat(output.command().empty() ? "" : " ", shell_quoted(word));
    output.add_command(word);
  }
  if (launcher_.preflight().first_invocation.engine != nullptr &&
      launcher_.preflight().first_invocation.place != Invocation::Place::kHidden) {
    output.set_engine(launcher_.preflight().first_invocation.engine->name);
  }
  output.set_enforce(launcher_.preflight().limit_library.has_value());
  if (!launch.ready_url.empty()) {
    output.set_ready_url(launch.ready_url);
  }
  console_.show(output, text + "\n");
  return kDone;
}

int Keeper::fail_to_spawn(const Error& error) {
  console_.fail(exit_status_of_spawn(error), error.message);
  return exit_status_of_spawn(error);
}

// Returns kDone, or the exit status.
Result<int> Keeper::check_command() {
  const Result<v1::GetStatusResponse> status = console_.fresh_status(tree_.start_cancelled());
  GPUADMIT_TRY(launcher_.check_command(status));
  const std::string& program = arguments_.argv.front();
  if (const Status found = os::check_runnable(program);
      !found && program.find('{') == std::string::npos) {
    return fail_to_spawn(found.error());
  }
  GPUADMIT_TRY(launcher_.make_request(status));
  return kDone;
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

// Returns kDone if the command runs, and otherwise the exit status.
Result<int> Keeper::start() {
  notifier_.waiting();
  GPUADMIT_ASSIGN(const std::optional<v1::Grant> granted, acquire());
  if (!granted) {
    return launcher_.request().requeues.empty() ? kRunFailed : kRecalled;
  }
  if (!granted->bound_to_caller()) {
    return failure(ErrorCode::kFailedPrecondition,
                   "that request id already runs a command, under grant ", granted->id());
  }
  grant_id_ = granted->id();
  if (starts_ > 0) {
    say_in_passing(cat("gpuadmit: restart ", starts_, ", under grant ", grant_id_));
  }
  if (granted->has_recall()) {
    say_in_passing(cat("gpuadmit: ", recalled_for(*granted), " before the command has started"));
    return kRecalled;
  }
  if (const std::string warning = idleness_warning(*granted); !warning.empty()) {
    say_in_passing(warning);
  }
  if (starts_ == 0 && launcher_.request().auto_size) {
    say_in_passing(cat("gpuadmit: --mem auto is ", format_size(granted->bytes())));
  }
  notifier_.starting(grant_id_,
                     arguments_.request.gate_timeout.value_or(core::kDefaultGateTimeout));
  std::unique_ptr<LimitServer> limit;
  if (launcher_.preflight().limit_library) {
    GPUADMIT_ASSIGN(limit, LimitServer::create(*granted));
  }
  monitor_.reset();
  recall_handler_.emplace(tree_);
  monitor_.emplace(
      console_, *granted, std::move(limit),
      Monitor::Observer{[this](const v1::Grant& now) { recall_handler_->update(now); },
                        [this, id = grant_id_](const auto& last) { tell_of_end(id, last); },
                        arguments_.notify_socket.empty()
                            ? std::function<void()>()
                            : [this, id = grant_id_] { notifier_.ready(id); }});
  GPUADMIT_ASSIGN(Launch launch, launcher_.prepare(*granted, monitor_->limit(), starts_));
  if (const auto url = parse_url(launch.ready_url);
      url && arguments_.ready_url.empty() && answers_ok(*url)) {
    say(cat("gpuadmit: another server answers at ", launch.ready_url,
            ", so the start gate will wait for its timeout",
            arguments_.notify_socket.empty() ? "" : ", and systemd cannot be told when it is ready",
            "; give this one its own --port, or use --ready-url"));
    launch.ready_url.clear();
  }
  if (const Status started = tree_.start(launch.command); !started) {
    if (started.error().code == ErrorCode::kCancelled) {
      return started.error();
    }
    return fail_to_spawn(started.error());
  }
  ++starts_;
  monitor_->start(launch.ready_url);
  return kDone;
}

void Keeper::stop_monitor() {
  if (monitor_) {
    recall_handler_.value().finish();
    monitor_->finish();
  }
}

// If the daemon is away, it finds this process gone when it returns.
void Keeper::release(bool may_linger) {
  stop_monitor();
  if (!grant_id_.empty()) {
    std::ignore = console_.daemon.release(
        grant_id_, {.restart_wait = Duration::zero(), .answer_limit = std::chrono::seconds(1)},
        may_linger, has_failed_);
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

void Keeper::give_up(const Result<int>& outcome, const Report& report) {
  release(launcher_.request().requeues != grant_id_);
  const int signal = tree_.cancelling_signal();
  if (!outcome && signal == 0) {
    console_.fail(kRunFailed, outcome.error().message);
  }
  report(signal != 0 ? W_EXITCODE(0, signal) : W_EXITCODE(outcome ? *outcome : kRunFailed, 0));
}

void Keeper::finish(int status, const Report& report) {
  // A signal is how servers and notebooks usually end, and a shell reports one as 128 or more.
  has_failed_ = WIFEXITED(status) && WEXITSTATUS(status) > 0 && WEXITSTATUS(status) < 128;
  if (tree_.reap_descendants(false)) {
    detach_from_stdio();
    report(status);
    tree_.reap_descendants(true);
    release(true);
  } else {
    release(true);
    report(status);
  }
}

void Keeper::keep(const Report& report) {
  if (const Result<int> checked = check_command(); !checked || *checked != kDone) {
    return give_up(checked, report);
  }
  do {
    const Result<int> started = start();
    const bool has_new_grant = grant_id_ != launcher_.request().requeues;
    if (!started || !has_new_grant || (*started != kDone && *started != kRecalled)) {
      return give_up(started, report);
    }
    if (*started == kDone) {
      const int status = tree_.await_command();
      if (!recall_handler_.value().has_stopped_command()) {
        return finish(status, report);
      }
      tree_.reap_descendants(true);
    }
  } while (requeue());
  release(false);
  report(W_EXITCODE(kRecalled, 0));
}

}  // namespace gpuadmit::cli
