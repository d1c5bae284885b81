#include "client/cli/run/keeper.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>

#include "client/cli/commands.h"
#include "client/cli/engines/sizing.h"
#include "client/cli/output.pb.h"
#include "client/cli/phrases.h"
#include "client/cli/run/label.h"
#include "client/cli/run/preload.h"
#include "client/cli/run/readiness.h"
#include "client/cli/waiting.h"
#include "core/base/check.h"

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

// A share of the total that is too large on every GPU is known to be so before the wait.
Status Keeper::check_setting_early(const std::vector<std::string>& allowed) const {
  if (approach_.first.engine == nullptr ||
      !approach_.first.engine->settings.contains(SizeSetting::kShareOfTotal)) {
    return Done{};
  }
  const AcquireRequest& request = arguments_.request;
  v1::Grant grant;
  grant.set_bytes(request.max_bytes.value_or(request.bytes));
  grant.add_devices();
  std::optional<GrantedGpu> smallest;
  for (const v1::GpuBackendDeviceStartupRecord& record : reachable_.value().records()) {
    const v1::DeviceResourceProfile& profile = record.resource_profile();
    if (profile.grantable_bytes() >= request.bytes &&
        detail::Reachable::is_among(record, allowed) &&
        (!smallest || profile.visible_bytes() < smallest->visible)) {
      smallest =
          GrantedGpu{grant.bytes(), profile.visible_bytes(), 0, profile.terms().util_ceiling()};
    }
  }
  if (smallest) {
    GPUADMIT_TRY(plan(arguments_, approach_, grant, {*smallest}));
  }
  return Done{};
}

Status Keeper::make_request(const Result<v1::GetStatusResponse>& status) {
  const std::stop_token stop = tree_.start_cancelled();
  GPUADMIT_TRY(status);
  GPUADMIT_ASSIGN(v1::ListRecordsResponse records, console_.list(v1::ListRecordsRequest(), {stop}));
  const detail::Reachable& reachable = reachable_.emplace(std::move(records), status->simulated());

  AcquireRequest& request = request_ = arguments_.request;
  GPUADMIT_ASSIGN(request.devices, reachable.allowed(request.devices));
  GPUADMIT_TRY(check_setting_early(request.devices));
  request.wait = kForever;
  request.encloses_command = true;
  request.refuse_deadlock = !arguments_.wait;
  request.gate = request.gate || !arguments_.ready_url.empty() ||
                 (!approach_.library && !health_url(approach_.first).empty());
  if (request.label.empty()) {
    request.label = default_label(arguments_.argv);
    if (request.linger > Duration::zero()) {
      warn({cat("your next request with the label ", quote(request.label), " will take over what ",
                "lingers, whatever it runs; give this command a --label of its own")});
    }
  }
  return Done{};
}

Result<std::optional<v1::Grant>> Keeper::acquire() {
  GPUADMIT_ASSIGN(const auto response,
                  acquire_with_progress(console_, arguments_, request_, tree_.start_cancelled()));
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

Result<Launch> Keeper::prepare(const v1::Grant& grant, const LimitServer* limit) {
  // The wait may have been long, and engines size themselves from what is free now.
  const Engine* engine = approach_.first.engine;
  const bool wants_ordinals = engine != nullptr && engine->wants_ordinals;
  v1::GetStatusResponse status;
  if (wants_ordinals || (engine != nullptr && !approach_.library)) {
    GPUADMIT_ASSIGN(status, console_.fresh_status(tree_.start_cancelled()));
  }
  std::vector<GrantedGpu> gpus;
  for (const v1::GrantDevice& device : grant.devices()) {
    GrantedGpu& gpu = gpus.emplace_back(
        GrantedGpu{grant.bytes(), device.visible_bytes(), device.visible_bytes()});
    for (const v1::DeviceStatus& one : status.devices()) {
      gpu.free = one.uuid() == device.uuid() ? one.free_bytes() : gpu.free;
    }
    for (const v1::GpuBackendDeviceStartupRecord& record : reachable_.value().records()) {
      if (record.device_ordinal() == device.device_ordinal()) {
        gpu.ceiling = record.resource_profile().terms().util_ceiling();
      }
    }
  }
  GPUADMIT_ASSIGN(Launch launch, plan(arguments_, approach_, grant, gpus));
  warn(launch.warnings);
  if (!arguments_.ready_url.empty()) {
    GPUADMIT_TRY(parse_url(launch.ready_url));
  }
  // CUDA may leave out a GPU that is in trouble, which shifts the ordinals of the others.
  const auto is_in_trouble = [](const v1::DeviceStatus& one) {
    return one.health() == v1::DeviceStatus::FAULTED || one.health() == v1::DeviceStatus::UNKNOWN;
  };
  const bool by_ordinal = wants_ordinals && std::none_of(status.devices().begin(),
                                                         status.devices().end(), is_in_trouble);
  auto& environment = launch.command.environment;
  environment["CUDA_VISIBLE_DEVICES"] = reachable_.value().visible_devices(grant, by_ordinal);
  environment["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID";
  environment["GPUADMIT_SOCKET"] = console_.daemon.socket();
  // The limit of a `run` around this one is not this grant's.
  if (limit != nullptr || !os::environment_variable(limit::kVariable).empty()) {
    environment[limit::kVariable] = limit != nullptr ? limit->variable() : "";
  }
  if (arguments_.requeue) {
    environment["GPUADMIT_RESTARTS"] = cat(starts_);
  }
  if (approach_.library) {
    preload(*approach_.library, launch.command);
  }
  pass_into_apptainer(approach_.library, launch.command);
  return launch;
}

Result<int> Keeper::dry_run() {
  const Result<v1::GetStatusResponse> status = console_.fresh_status();
  GPUADMIT_ASSIGN(approach_, preflight(arguments_, status && status->enforce_by_default()));
  GPUADMIT_TRY(make_request(status));
  GPUADMIT_ASSIGN(const std::optional<v1::Grant> granted, acquire());
  if (!granted) {
    return kRunFailed;
  }
  GPUADMIT_ASSIGN(const Launch launch, prepare(*granted, nullptr));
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
  if (approach_.first.engine != nullptr && approach_.first.place != Invocation::Place::kHidden) {
    output.set_engine(approach_.first.engine->name);
  }
  output.set_enforce(approach_.library.has_value());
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
  // What is wrong with the command is told even where there is no daemon.
  const Result<v1::GetStatusResponse> status = console_.fresh_status(tree_.start_cancelled());
  GPUADMIT_ASSIGN(approach_, preflight(arguments_, status && status->enforce_by_default()));
  const std::string& program = arguments_.argv.front();
  if (const Status found = os::check_runnable(program);
      !found && program.find('{') == std::string::npos) {
    return fail_to_spawn(found.error());
  }
  GPUADMIT_TRY(make_request(status));
  return kDone;
}

// Returns kDone if the command runs, and otherwise the exit status.
Result<int> Keeper::start() {
  GPUADMIT_ASSIGN(const std::optional<v1::Grant> granted, acquire());
  if (!granted) {
    return request_.requeues.empty() ? kRunFailed : kRecalled;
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
  std::unique_ptr<LimitServer> limit;
  if (approach_.library) {
    GPUADMIT_ASSIGN(limit, LimitServer::create(*granted));
  }
  monitor_.emplace(arguments_, console_, tree_, *granted, std::move(limit));
  GPUADMIT_ASSIGN(Launch launch, prepare(*granted, monitor_->limit()));
  if (const auto url = parse_url(launch.ready_url);
      url && arguments_.ready_url.empty() && answers_ok(*url)) {
    say(cat("gpuadmit: another server answers at ", launch.ready_url,
            ", so the start gate will wait for ",
            "its timeout; give this one its own --port, or use --ready-url"));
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
    monitor_->finish();
  }
}

// If the daemon is away, it finds this process gone when it returns.
void Keeper::release(bool may_linger) {
  stop_monitor();
  if (!grant_id_.empty()) {
    std::ignore = console_.daemon.release(
        grant_id_, {.restart_wait = Duration::zero(), .answer_limit = std::chrono::seconds(1)},
        may_linger);
  }
}

// The daemon ends the old grant as it takes the new request, so that its place is never lost.
bool Keeper::requeue() {
  stop_monitor();
  if (!arguments_.requeue || !tree_.prepare_restart()) {
    return false;
  }
  say_in_passing("gpuadmit: the command has stopped, and waits to be restarted");
  request_.requeues = grant_id_;
  request_.request_id.clear();
  return true;
}

void Keeper::give_up(const Result<int>& outcome, const Report& report) {
  release(request_.requeues != grant_id_);
  const int signal = tree_.cancelling_signal();
  if (!outcome && signal == 0) {
    console_.fail(kRunFailed, outcome.error().message);
  }
  report(signal != 0 ? W_EXITCODE(0, signal) : W_EXITCODE(outcome ? *outcome : kRunFailed, 0));
}

void Keeper::finish(int status, const Report& report) {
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
    const bool has_new_grant = grant_id_ != request_.requeues;
    if (!started || !has_new_grant || (*started != kDone && *started != kRecalled)) {
      return give_up(started, report);
    }
    if (*started == kDone) {
      const int status = tree_.await_command();
      if (!monitor_.value().eviction().has_stopped_command()) {
        return finish(status, report);
      }
      tree_.reap_descendants(true);
    }
  } while (requeue());
  release(false);
  report(W_EXITCODE(kRecalled, 0));
}

}  // namespace gpuadmit::cli
