// gpuadmit doctor: what is wrong, and what to do about it.
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <set>

#include "client/cli/commands.h"
#include "client/cli/console.h"
#include "client/cli/engines/table.h"
#include "client/cli/layout.h"
#include "client/cli/output.pb.h"
#include "client/cli/phrases.h"
#include "client/cli/run/preload.h"
#include "core/base/check.h"
#include "os/paths.h"
#include "os/spawn.h"
#include "version.h"

namespace gpuadmit::cli {
namespace {

using Finding = DoctorOutput::Finding;

// This is far less than other commands wait, since a hung daemon is one of the things to find.
constexpr Duration kAnswerLimit = std::chrono::seconds(10);

class Doctor {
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
                     : "Start it: systemctl enable --now gpuadmitd. In a container, mount the "
                       "socket's folder.");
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
      warn("config", warning, "Compare it with the UUIDs in `gpuadmit records`.");
    }
  }

  void check_device(const v1::DeviceStatus& device) {
    const std::string gpu = cat(device.device_ordinal());
    if (device.health() == v1::DeviceStatus::FAULTED) {
      problem("device", state_of(device),
              cat("Run: gpuadmit reset ", gpu, ". If that fails, reboot."));
    } else if (device.health() == v1::DeviceStatus::UNKNOWN) {
      problem("device", state_of(device), "Look for NVRM lines in dmesg. The daemon keeps trying.");
    } else if (device.health() == v1::DeviceStatus::DRAINING) {
      warn("device", state_of(device),
           cat("End an admin's drain with `gpuadmit resume ", gpu,
               "`, and the driver's with `gpuadmit reset ", gpu, "`."));
    } else {
      ok("device", state_of(device));
    }
    if (const Bytes unplanned =
            device.foreign_bytes() + device.orphan_bytes() + device.overrun_bytes();
        unplanned > 0) {
      warn(
          "use", cat("GPU ", gpu, ": ", format_size(unplanned), " is used without a grant"),
          "`gpuadmit status` says by whom. Start such jobs with `gpuadmit run`, or adopt them with "
          "`gpuadmit acquire --pid`.");
    }
  }

  void check_limits(const v1::GetStatusResponse& status, const v1::ListGrantsResponse& list) {
    if (const auto library = find_limit_library(); status.enforce_by_default() && !library) {
      warn("limit", library.error().message, "Until it is there, `gpuadmit run` enforces nothing.");
    }
    for (const v1::Grant& grant : list.grants()) {
      const auto escapes = [&](const v1::GrantDevice& device) {
        return (grant.enforced() ? device.overrun_bytes() : device.used_bytes()) > 0;
      };
      if (grant.has_limit_bytes() && std::ranges::any_of(grant.devices(), escapes)) {
        warn("limit",
             cat("grant ", grant.id(), " of ", holder_of(grant),
                 grant.enforced() ? " is enforced, but overruns"
                                  : " asked for a limit, and uses the GPU without it"),
             "See what escapes the limit, in docs/limit.md.");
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

  void check_records(const v1::ListRecordsResponse& list) {
    std::set<std::string> classes;
    for (const v1::GpuBackendDeviceStartupRecord& record : list.records()) {
      const v1::MemoryManagerInstallation& installation = record.memory_manager_installation();
      if (installation.status() != v1::MemoryManagerInstallation::OWNED) {
        warn("device",
             cat("GPU ", record.device_ordinal(), " is ",
                 v1::MemoryManagerInstallation::Status_Name(installation.status()), ": ",
                 installation.cause()),
             installation.retry_can_help()
                 ? "If it lasts, check the driver and restart the daemon."
                 : "If that is not intended, change it and restart the daemon.");
      }
      classes.insert(record.resource_profile().class_());
    }
    classes.erase("");
    for (const std::string& name : classes) {
      if (name == "discrete" || name == "unified" || name == "b200") {
        warn("classes", cat("the shipped driver terms of class ", name, " are an estimate"),
             "If holders overrun by a fixed amount, give the GPU a class of its own in class_dir.");
      } else {
        ok("classes", cat("class ", name, " is in use"));
      }
    }
  }

  // Only gpuadmitd can read the config and the class files, and load the driver.
  void check_config(std::string file, const Result<v1::GetStatusResponse>& status) {
    if (status && status->detached()) {
      warn("config", "it was not checked, because that opens the driver",
           "Run this again once the daemon is attached.");
      return;
    }
    file = file.empty() && status ? status->config_file() : file;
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

  [[nodiscard]] std::string text() const {
    std::string text;
    for (const Finding& finding : output.findings()) {
      constexpr std::string_view kIndent = "         ";
      const std::string level = lowercase(Finding::Level_Name(finding.level()));
      text += wrap(cat(finding.check(), ": ", finding.message()), kIndent)
                  .replace(0, level.size(), level);
      text += wrap(finding.advice(), kIndent);
    }
    return text;
  }

  DoctorOutput output;
  bool has_problem = false;

 private:
  void add(Finding::Level level, const char* check, const std::string& message,
           const std::string& advice) {
    Finding& finding = *output.add_findings();
    finding.set_level(level);
    finding.set_check(check);
    finding.set_message(printable(message));
    finding.set_advice(advice);
  }
  void ok(const char* check, const std::string& message) { add(Finding::OK, check, message, ""); }
  void warn(const char* check, const std::string& message, const std::string& advice) {
    add(Finding::WARNING, check, message, advice);
  }
  void problem(const char* check, const std::string& message, const std::string& advice) {
    add(Finding::PROBLEM, check, message, advice);
    has_problem = true;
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
    for (const v1::DeviceStatus& device : status->devices()) {
      doctor.check_device(device);
    }
    GPUADMIT_ASSIGN(const v1::ListRecordsResponse records, console.list(v1::ListRecordsRequest()));
    doctor.check_records(records);
    GPUADMIT_ASSIGN(const v1::ListGrantsResponse grants, console.list(v1::ListGrantsRequest()));
    doctor.check_limits(*status, grants);
  }
  doctor.check_engines();
  doctor.check_config(arguments.config, status);
  console.show(doctor.output, doctor.text());
  if (!status) {
    return kNoDaemon;
  }
  return doctor.has_problem ? kError : kDone;
}

}  // namespace gpuadmit::cli
