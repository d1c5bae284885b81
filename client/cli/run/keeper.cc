#include "client/cli/run/keeper.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

#include "client/cli/commands.h"
#include "client/cli/engines/sizing.h"
#include "client/cli/output.pb.h"
#include "client/cli/run/label.h"
#include "client/cli/run/notices.h"
#include "client/cli/run/preload.h"
#include "client/cli/run/readiness.h"
#include "client/cli/waiting.h"
#include "core/base/check.h"

namespace gpuadmit::cli {
namespace {

constexpr Duration kReadinessInterval{250};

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

Result<std::optional<v1::Grant>> Keeper::acquire(const Result<v1::GetStatusResponse>& status) {
  const std::stop_token stop = tree_.start_cancelled();
  GPUADMIT_TRY(status);
  GPUADMIT_ASSIGN(v1::ListRecordsResponse records, console_.list(v1::ListRecordsRequest(), {stop}));
  const detail::Reachable& reachable = reachable_.emplace(std::move(records), status->simulated());

  AcquireRequest request = arguments_.request;
  GPUADMIT_ASSIGN(request.devices, reachable.allowed(request.devices));
  GPUADMIT_TRY(check_setting_early(request.devices));
  request.wait = kForever;
  request.encloses_command = true;
  request.refuse_deadlock = !arguments_.wait;
  request.gate = request.gate || !arguments_.ready_url.empty() ||
                 (!approach_.library && !health_url(approach_.first).empty());
  request.label = request.label.empty() ? default_label(arguments_.argv) : request.label;
  GPUADMIT_ASSIGN(const auto response, acquire_with_progress(console_, arguments_, request, stop));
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

Result<Launch> Keeper::prepare(const v1::Grant& grant) {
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
  if (limit_ != nullptr || !os::environment_variable(limit::kVariable).empty()) {
    environment[limit::kVariable] = limit_ != nullptr ? limit_->variable() : "";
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
  GPUADMIT_ASSIGN(const std::optional<v1::Grant> granted, acquire(status));
  if (!granted) {
    return kRunFailed;
  }
  GPUADMIT_ASSIGN(const Launch launch, prepare(*granted));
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

// The limit holds whether or not the daemon hears of it. After a restart the watch tells it again.
void Keeper::report_limit(const std::string& grant_id) {
  const std::scoped_lock lock(reporting_);
  v1::ReportLimitRequest request;
  request.set_grant_id(grant_id);
  request.set_bytes(limit_->limit());
  request.set_attached(limit_->attached());
  std::ignore = console_.daemon.call(request, {finished_.get_token(), Duration::zero()});
}

// The threads end with the process, and all that they use lasts as long.
void Keeper::watch_in_background(const v1::Grant& grant, const std::string& ready_url) {
  std::thread([this, id = grant.id()] {
    Notices notices;
    const auto last = console_.daemon.watch(id, finished_.get_token(), [&](const v1::Grant& now) {
      holds_gate_ = now.gate() == v1::Grant::STARTING;
      if (limit_ != nullptr && !now.has_ending()) {
        limit_->set_limit(now.bytes());
        if (now.limit_bytes() != now.bytes() || now.enforced() != limit_->attached()) {
          report_limit(id);
        }
      }
      notices.update(now, limit_ != nullptr, limit_ != nullptr && limit_->attached());
      return false;
    });
    if (finished_.stop_requested()) {
      return;
    }
    const v1::Ending ending = last ? last->ending() : v1::Ending();
    const bool gpu_failed = ending.reason() == v1::Ending::DEVICE_FAULTED ||
                            ending.reason() == v1::Ending::DEVICE_RESET;
    const bool terminates = gpu_failed && !arguments_.ignore_faults;
    say(cat("gpuadmit: grant ", id,
            " has ended: ", printable(last ? ending.message() : last.error().message),
            terminates ? "; sending the command SIGTERM" : "; the command runs on without one"));
    if (terminates) {
      tree_.terminate_all();
    }
  }).detach();

  if (limit_ != nullptr) {
    std::thread([this, id = grant.id()] {
      limit_->serve([&] { std::thread([&] { report_limit(id); }).detach(); });
    }).detach();
  }

  if (const auto url = parse_url(ready_url); url && grant.gate() == v1::Grant::STARTING) {
    std::thread([this, id = grant.id(), url = *url] {
      while (!answers_ok(url)) {
        std::this_thread::sleep_for(kReadinessInterval);
        if (!holds_gate_) {
          return;
        }
      }
      v1::MarkReadyRequest request;
      request.set_grant_id(id);
      std::ignore = console_.daemon.call(request, {finished_.get_token(), kForever});
    }).detach();
  }
}

int Keeper::fail_to_spawn(const Error& error) {
  console_.fail(exit_status_of_spawn(error), error.message);
  return exit_status_of_spawn(error);
}

// Returns kDone if the command runs, and otherwise the exit status.
Result<int> Keeper::start(v1::Grant& grant) {
  // What is wrong with the command is told even where there is no daemon.
  const Result<v1::GetStatusResponse> status = console_.fresh_status(tree_.start_cancelled());
  GPUADMIT_ASSIGN(approach_, preflight(arguments_, status && status->enforce_by_default()));
  const std::string& program = arguments_.argv.front();
  if (const Status found = os::check_runnable(program);
      !found && program.find('{') == std::string::npos) {
    return fail_to_spawn(found.error());
  }
  GPUADMIT_ASSIGN(const std::optional<v1::Grant> granted, acquire(status));
  if (!granted) {
    return kRunFailed;
  }
  if (!granted->bound_to_caller()) {
    return failure(ErrorCode::kFailedPrecondition,
                   "that request id already runs a command, under grant ", granted->id());
  }
  grant = *granted;
  if (approach_.library) {
    GPUADMIT_ASSIGN(limit_, LimitServer::create(grant));
    report_limit(grant.id());
  }
  GPUADMIT_ASSIGN(Launch launch, prepare(grant));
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
  watch_in_background(grant, launch.ready_url);
  return kDone;
}

// If the daemon is away, it finds this process gone when it returns.
void Keeper::release(const v1::Grant& grant) {
  finished_.request_stop();
  if (!grant.id().empty()) {
    std::ignore = console_.daemon.release(
        grant.id(), {.restart_wait = Duration::zero(), .answer_limit = std::chrono::seconds(1)});
  }
}

void Keeper::keep(const std::function<void(int)>& report) {
  v1::Grant grant;
  const Result<int> started = start(grant);
  if (!started || *started != kDone) {
    release(grant);
    const int signal = tree_.cancelling_signal();
    if (!started && signal == 0) {
      console_.fail(kRunFailed, started.error().message);
    }
    report(signal != 0 ? W_EXITCODE(0, signal) : W_EXITCODE(started ? *started : kRunFailed, 0));
    return;
  }
  const int status = tree_.await_command();
  if (tree_.reap_descendants(false)) {
    detach_from_stdio();
    report(status);
    tree_.reap_descendants(true);
    release(grant);
  } else {
    release(grant);
    report(status);
  }
}

}  // namespace gpuadmit::cli
