// gpuadmit doctor: what is wrong, and what to do about it.
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "client/cli/commands.h"
#include "client/cli/console.h"
#include "client/cli/doctor/devices.h"
#include "client/cli/engines/table.h"
#include "client/cli/phrases.h"
#include "client/cli/run/preload.h"
#include "core/base/check.h"
#include "os/paths.h"
#include "os/spawn.h"
#include "version.h"

namespace gpuadmit::cli {
namespace {

// This is far less than other commands wait, since a hung daemon is one of the things to find.
constexpr Duration kAnswerLimit = std::chrono::seconds(10);

class Doctor : public Findings {
 public:
  void check_socket(const std::string& socket, const Result<v1::GetStatusResponse>& status) {
    struct stat about {};
    const bool exists = stat(socket.c_str(), &about) == 0;
    if (status) {
      ok("socket", cat("gpuadmitd ", status->version(), " answers at ", socket));
    } else if (exists ? access(socket.c_str(), W_OK) != 0 : errno == EACCES) {
      problem(
          "permissions", cat("you may not open ", socket),
          "Ask an admin for access to the socket and its folder; it is installed with mode 0666.");
    } else {
      problem("socket", status.error().message,
              exists ? "See why the daemon has stopped, or hangs: journalctl -u gpuadmitd"
                     : "Start it: systemctl enable --now gpuadmitd, or without root: gpuadmitd "
                       "--user. In a container, mount the socket's folder.");
    }
  }

  void check_daemon(const v1::GetStatusResponse& status) {
    ok("permissions", status.caller_is_admin() ? "you are an admin"
                                               : "you may read and acquire, but are not an admin");
    if (status.version() != kVersion) {
      warn("daemon", cat("this client is ", kVersion, ", and the daemon ", status.version()),
           "After an upgrade, run: systemctl restart gpuadmitd");
    }
    if (!status.store_problem().empty()) {
      problem("state", status.store_problem(),
              "Free some space on that disk. Grants resume by themselves.");
    }
    if (status.detached()) {
      problem("driver", "the daemon is detached",
              "When the maintenance is over, run: gpuadmit attach");
    } else if (!status.driver_problem().empty()) {
      problem(
          "driver", status.driver_problem(),
          "Check that nvidia-smi works; after a driver upgrade, reload the module or reboot. If it "
          "does work, run: systemctl restart gpuadmitd");
    } else if (status.simulated()) {
      warn("driver", "the GPUs are SIMULATED",
           "To serve real ones, start gpuadmitd without --simulate.");
    } else {
      ok("driver", "the driver answers");
    }
    std::vector<std::string> stuck;
    for (const v1::Use& use : status.waiting_for_each_other()) {
      stuck.push_back(holder_of(use));
    }
    if (!stuck.empty()) {
      warn("queue", "these holders wait for each other: " + join(stuck, ", "),
           "None can go on until one stops waiting, or its grant ends: gpuadmit release ID");
    }
    for (const v1::Grant& grant : status.recalled_grants()) {
      if (grant.recall().late()) {
        warn("queue", cat(recalled_for(grant), ", and ", holder_of(grant), " is late to yield"),
             "Its bytes stay charged until it does. Ask its owner, or end its process.");
      }
    }
    for (const std::string& warning : status.warnings()) {
      warn("config", warning,
           "After a change to the config, run `gpuadmit reload`. `gpuadmit records` shows "
           "each GPU's UUID and class.");
    }
  }

  void check_limits(const v1::GetStatusResponse& status, const v1::ListGrantsResponse& list) {
    if (const auto library = find_limit_library(); status.enforce_by_default() && !library) {
      warn("limit", library.error().message, "Until it is there, `gpuadmit run` enforces nothing.");
    }
    for (const v1::Grant& grant : list.grants()) {
      Bytes escaped = 0;
      for (const v1::GrantDevice& device : grant.devices()) {
        escaped =
            std::max(escaped, grant.enforced() ? device.overrun_bytes() : device.used_bytes());
      }
      if (grant.has_limit_bytes() && escaped > 0) {
        warn("limit",
             cat("grant ", grant.id(), " of ", holder_of(grant),
                 grant.enforced() ? " is enforced, but overruns by " + format_size(escaped)
                                  : " asked for a limit, and uses the GPU without it"),
             cat("See what escapes the limit, in docs/limit.md.",
                 grant.enforced()
                     ? " If nothing does, the driver's terms are too small by that much."
                     : ""));
      }
    }
  }

  void check_engines() {
    if (const Result<EngineTable> table = load_engines(); !table) {
      problem("engines", table.error().message, "Correct it, or `gpuadmit run` starts nothing.");
    } else if (!table->file.empty()) {
      ok("engines", cat(table->file, " is in use"));
    }
  }

  // Only gpuadmitd can read the config and the class files, and load the driver.
  void check_config(std::string file, const std::string& socket,
                    const Result<v1::GetStatusResponse>& status) {
    if (status && status->detached()) {
      warn("config", "it was not checked, because that opens the driver",
           "Run this again once the daemon is attached.");
      return;
    }
    file = file.empty() && status ? status->config_file() : file;
    // A user's own daemon may have started before its file was there, or have failed for it.
    const std::string own = os::user_config_directory() + "/config.toml";
    if (file.empty() && os::exists(own) &&
        (socket == os::user_socket() || (!status && !os::has_system_daemon()))) {
      file = own;
    }
    const char* path = file.empty() ? os::kDefaultConfig : file.c_str();
    if (access(path, R_OK) != 0 && errno == EACCES) {
      warn("config", cat("it was not checked, because you may not read ", path),
           "Run this as root.");
      return;
    }
    const std::string beside = os::program_directory() + "/gpuadmitd";
    os::Command command{{os::exists(beside) ? beside : "gpuadmitd", "--check-config"}};
    if (!file.empty()) {
      command.arguments.insert(command.arguments.end(), {"--config", file});
    }
    if (file == own) {
      command.arguments.emplace_back("--user");  // for its classes
    }
    const auto checked = os::run_to_end(command);
    const std::vector<std::string_view> lines =
        split(checked ? std::string_view(checked->text) : "", "\n");
    if (lines.empty()) {
      warn("config", "it was not checked, because gpuadmitd is not installed here",
           "Run this on the host.");
    } else if (checked->status != 0) {
      problem("config", std::string(lines.back()),
              "Correct it, or the daemon will not start again.");
    } else {
      ok("config", std::string(lines.back()));
      if (!status && lines.front().starts_with("sizes were not checked")) {
        problem("driver", std::string(lines.front()),
                "Install or repair NVIDIA's driver until nvidia-smi works.");
      }
    }
  }
};

}  // namespace

Result<int> doctor(const Arguments& arguments, Console& console) {
  Doctor doctor;
  v1::GetStatusRequest request;
  request.set_fresh(true);
  const auto status = console.daemon.call(
      request, {.restart_wait = kAnswerLimit / 5, .answer_limit = kAnswerLimit});
  doctor.check_socket(console.daemon.socket(), status);
  if (status) {
    doctor.check_daemon(*status);
    GPUADMIT_ASSIGN(const v1::ListRecordsResponse records, console.list(v1::ListRecordsRequest()));
    check_devices(*status, records, doctor);
    GPUADMIT_ASSIGN(const v1::ListGrantsResponse grants, console.list(v1::ListGrantsRequest()));
    doctor.check_limits(*status, grants);
  }
  doctor.check_engines();
  doctor.check_config(arguments.config, console.daemon.socket(), status);
  console.show(doctor.output, doctor.text());
  if (!status) {
    return kNoDaemon;
  }
  return doctor.has_problem ? kError : kDone;
}

}  // namespace gpuadmit::cli
