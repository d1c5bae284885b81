// gpuadmit acquire, release, renew, resize, idle, busy, recall, cancel and ready.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <thread>

#include "client/cli/commands.h"
#include "client/cli/phrases.h"
#include "client/cli/signals.h"
#include "client/cli/waiting.h"
#include "core/base/check.h"
#include "os/files.h"
#include "os/procfs.h"
#include "os/sleep.h"

namespace gpuadmit::cli {
namespace {

constexpr std::string_view kHintToWait = "; waiting can help (--wait 10m)";

// A grant bound to a wrapper or a subshell would end as soon as `gpuadmit acquire` exits.
bool exits_with_command(const os::ProcessStat& process) {
  constexpr std::array<std::string_view, 7> kWrappers = {"sudo",    "doas", "runuser", "su",
                                                         "timeout", "time", "strace"};
  constexpr std::array<std::string_view, 8> kShells = {"sh",  "bash", "dash", "zsh",
                                                       "ksh", "mksh", "fish", "busybox"};
  if (std::ranges::find(kWrappers, process.name) != kWrappers.end()) {
    return true;
  }
  // A script's process is named after the script.
  const std::string program = os::read_link(cat("/proc/", process.id.pid, "/exe"));
  const std::string name = program.empty() ? process.name : program.substr(program.rfind('/') + 1);
  return process.forked_without_exec && std::ranges::find(kShells, name) != kShells.end();
}

Result<std::uint32_t> calling_shell() {
  auto pid = static_cast<std::uint32_t>(getppid());
  for (auto process = os::read_stat(pid);
       process && exits_with_command(*process) && process->parent > 1;
       process = os::read_stat(pid)) {
    pid = process->parent;
  }
  if (pid == 0) {
    return invalid("there is no calling shell to bind the grant to; give --pid or --ttl");
  }
  return pid;
}

std::string summary_of(const v1::Grant& grant) {
  std::string text = cat(format_size(grant.bytes()), " on GPU ", ordinals_of(grant));
  if (grant.has_pid()) {
    text += cat(", bound to pid ", grant.pid(), " (", printable(grant.process_name()), ")");
  }
  if (!grant.cgroup().empty()) {
    text += cat(", bound to the cgroup ", printable(grant.cgroup()),
                grant.cgroup_seen() ? "" : ", which does not exist yet");
  }
  if (!grant.pods().empty()) {
    text += cat(", bound to pod ", join({grant.pods().begin(), grant.pods().end()}, " and "));
  }
  if (grant.has_ttl_ms()) {
    text += cat(", with a lease of ", format_duration(Duration(grant.ttl_ms())));
  }
  if (grant.has_max_time_ms()) {
    text += cat(", with a time limit of ", format_duration(Duration(grant.max_time_ms())));
  }
  if (grant.has_idle()) {
    const Bytes keep = grant.idle().keep_bytes();
    text += keep == 0 ? ", idle"
                      : cat(", idle; it would keep ", format_size(keep),
                            grant.idle().can_stop() ? " or end" : "");
  }
  return grant.has_recall() ? cat(text, ", recalled ", demand_of(grant.recall())) : text;
}

// A script that has grown its grant allocates next, so its `run` must have moved the limit by then.
void await_limit(Console& console, v1::Grant& grant) {
  std::stop_source late;
  const std::jthread timer([&](const std::stop_token& done) {
    os::sleep_for(std::chrono::seconds(2), done);
    late.request_stop();
  });
  const auto moved = console.daemon.watch(grant.id(), late.get_token(), [](const v1::Grant& now) {
    return now.limit_bytes() == now.bytes();
  });
  if (moved) {
    grant.set_limit_bytes(moved->limit_bytes());
  } else {
    say("gpuadmit: the grant's `run` has not moved its limit yet; is it stopped?");
  }
}

template <class Request>
Result<int> change_grant(Request request, const Arguments& arguments, Console& console) {
  request.set_grant_id(arguments.grant_id);
  GPUADMIT_ASSIGN(auto response, console.daemon.call(request));
  if (response.has_refusal()) {
    return console.refuse(response, response.refusal(), arguments.wait ? "" : kHintToWait);
  }
  if (v1::Grant& grant = *response.mutable_grant();
      grant.has_limit_bytes() && grant.limit_bytes() != grant.bytes()) {
    await_limit(console, grant);
  }
  console.show(response,
               cat("grant ", response.grant().id(), ": ", summary_of(response.grant()), "\n"));
  return kDone;
}

}  // namespace

Result<int> acquire(const Arguments& arguments, Console& console) {
  AcquireRequest request = arguments.request;
  request.adopt = request.pid.has_value();
  const bool names_holder = request.pid || !request.cgroup.empty() || !request.pods.empty();
  request.lease_only = !names_holder && request.ttl;
  if (!names_holder && !request.ttl) {
    GPUADMIT_ASSIGN(request.pid, calling_shell());
  }

  // Dying at once could leave the shell with a grant whose id it never saw.
  static std::stop_source interruption;
  static std::atomic<int> interrupted_by{0};
  handle_signals(block_signals({SIGINT, SIGTERM, SIGHUP}), [](const siginfo_t& about) {
    interrupted_by = about.si_signo;
    interruption.request_stop();
  });
  const auto status = console.fresh_status(interruption.get_token());
  auto response = status
                      ? acquire_with_progress(console, arguments, request, interruption.get_token())
                      : status.error();
  if (!response && interrupted_by != 0) {
    die_by_signal(interrupted_by);
  }
  GPUADMIT_TRY(response);
  GPUADMIT_TRY(console.daemon.yield_at_gate(*response));
  if (response->has_refusal()) {
    return console.refuse(*response, response->refusal(), kHintToWait);
  }
  const v1::Grant& grant = response->grant();
  if (const std::string warning = idleness_warning(grant); !warning.empty()) {
    say(warning);
  }
  if (!console.json) {
    say(cat(arguments.dry_run ? "would be granted " : "granted ", summary_of(grant)));
    for (const v1::GrantDevice& device : grant.devices()) {
      say(cat("  GPU ", device.device_ordinal(), "  ", device.uuid(), "  lane ", device.lane()));
    }
  }
  block_signals({SIGPIPE});
  const Status shown = console.try_show(*response, arguments.dry_run ? "" : grant.id() + "\n");
  // Nobody could release a grant whose id they never saw, unless by a request id of their own.
  if (!shown && !arguments.dry_run && request.request_id.empty()) {
    GPUADMIT_TRY(console.daemon.release(grant.id()));
    return failure(ErrorCode::kInternal, shown.error().message, "; the grant is released");
  }
  GPUADMIT_TRY(shown);
  return kDone;
}

Result<int> release(const Arguments& arguments, Console& console) {
  GPUADMIT_ASSIGN(const auto response, console.daemon.release(arguments.grant_id));
  console.show(response, cat("grant ", printable(arguments.grant_id),
                             response.released() ? " is released\n" : " had ended already\n"));
  return kDone;
}

Result<int> renew(const Arguments& arguments, Console& console) {
  v1::RenewRequest request;
  if (arguments.ttl) {
    request.set_ttl_ms(static_cast<std::uint64_t>(arguments.ttl->count()));
  }
  return change_grant(request, arguments, console);
}

Result<int> resize(const Arguments& arguments, Console& console) {
  v1::ResizeRequest request;
  request.set_bytes(arguments.size);
  request.set_wait_ms(static_cast<std::uint64_t>(arguments.wait.value_or(Duration{}).count()));
  GPUADMIT_TRY(console.fresh_status());
  return change_grant(request, arguments, console);
}

Result<int> idle(const Arguments& arguments, Console& console) {
  v1::SetIdleRequest request;
  request.set_keep_bytes(arguments.keep_bytes);
  request.set_can_stop(arguments.can_stop);
  request.set_worth(arguments.worth);
  return change_grant(request, arguments, console);
}

Result<int> busy(const Arguments& arguments, Console& console) {
  v1::SetIdleRequest request;
  request.set_busy(true);
  return change_grant(request, arguments, console);
}

Result<int> recall(const Arguments& arguments, Console& console) {
  v1::RecallGrantRequest request;
  request.set_grant_id(arguments.grant_id);
  GPUADMIT_ASSIGN(const auto response, console.daemon.call(request));
  const v1::Grant& grant = response.grant();
  console.show(response, response.has_grant()
                             ? cat("grant ", grant.id(), " of ", holder_of(grant), " is recalled ",
                                   demand_of(grant.recall()), "\n")
                             : printable(response.refusal().message()) + "\n");
  return kDone;
}

Result<int> cancel(const Arguments& arguments, Console& console) {
  std::vector<std::string> gone;
  for (const std::string& id : arguments.waiter_ids) {
    v1::CancelWaiterRequest request;
    request.set_waiter_id(printable(id));
    GPUADMIT_ASSIGN(const auto response, console.daemon.call(request));
    if (!response.cancelled()) {
      gone.push_back(printable(id));
    } else if (!console.json) {
      print(cat("waiter ", printable(id), " is cancelled\n"));
    }
  }
  // One may have been granted meanwhile, so a script must not take its job for stopped.
  if (!gone.empty()) {
    return failure(ErrorCode::kNotFound, "there is no waiter ", join(gone, ", "),
                   " in the queue; see `gpuadmit grants`");
  }
  v1::CancelWaiterResponse all;
  all.set_cancelled(true);
  console.show(all, "");
  return kDone;
}

Result<int> ready(const Arguments& arguments, Console& console) {
  return change_grant(v1::MarkReadyRequest(), arguments, console);
}

}  // namespace gpuadmit::cli
