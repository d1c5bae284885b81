#include "client/cli/run/preload.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>

#include "client/cli/engines/argv.h"
#include "client/limit/counter_file.h"
#include "client/limit/preload_order.h"
#include "core/base/check.h"

namespace gpuadmit::cli {
namespace {

// The loader would only print a line, and start the command without its limit.
Status check_loadable(const std::string& path) {
  if (path.find_first_of(": $") != std::string::npos) {
    return invalid(printable(path),
                   " cannot be preloaded from a path with a space, a colon or a $");
  }
  const Result<std::string> text = os::read_file(path, 16 * kMiB);
  GPUADMIT_TRY(text);
  if (!text->starts_with("\177ELF") || text->find(limit::kVariable) == std::string::npos) {
    return invalid(printable(path), " is not the limit library");
  }
  const os::Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  void* code = mmap(nullptr, 1, PROT_READ | PROT_EXEC, MAP_PRIVATE, file.get(), 0);
  if (code == MAP_FAILED) {
    return os::system_error(cat(path, " cannot be loaded, perhaps from a noexec mount"));
  }
  munmap(code, 1);
  return Done{};
}

std::string with_library(const std::string& own, const std::string& library) {
  Argv entries;
  for (const std::string_view entry : split(own, ": ")) {
    if (!entry.ends_with(limit::kLibraryName)) {
      entries.emplace_back(entry);
    }
  }
  const auto is_driver = [](const std::string& one) { return limit::place_in(one) < one.size(); };
  entries.insert(std::ranges::find_if(entries, is_driver), library);
  return join(entries, ":");
}

// Of a variable that Apptainer reads under either prefix.
std::string inherited(const std::string& ending) {
  const std::string newer = os::environment_variable(("APPTAINER" + ending).c_str());
  return newer.empty() ? os::environment_variable(("SINGULARITY" + ending).c_str()) : newer;
}

bool cleans_environment(const std::string& word) {
  return word.starts_with("--")
             ? word == "--cleanenv" || word == "--containall" || word == "--compat"
             : is_flag(word) && word.find_first_of("eC") != std::string::npos;
}

}  // namespace

Result<std::string> find_limit_library() {
  const std::string folder = os::program_directory();
  const std::string beside = os::absolute(cat(folder, "/", limit::kLibraryName));
  const std::string installed = os::absolute(cat(folder, "/../lib/gpuadmit/", limit::kLibraryName));
  if (!os::exists("/proc/self/fd")) {
    return failure(ErrorCode::kNotFound, "the limit needs /proc, which is not mounted");
  }
  for (const std::string& path : {beside, installed}) {
    if (os::exists(path)) {
      GPUADMIT_TRY(check_loadable(path));
      return path;
    }
  }
  return failure(ErrorCode::kNotFound, "the limit library is neither ", printable(beside), " nor ",
                 printable(installed), ". In a container, mount it as the first");
}

void preload(const std::string& library, os::Command& command) {
  command.environment["LD_PRELOAD"] = with_library(os::environment_variable("LD_PRELOAD"), library);
}

// What is handed on overrides a script's own values, so that is done only where it is needed.
void pass_into_apptainer(const std::optional<std::string>& library, os::Command& command) {
  const Argv programs = {"apptainer", "singularity"};
  const Argv words = words_of(join(command.arguments, " "));
  const auto named =
      std::ranges::find_if(words, [&](const auto& word) { return is_one_of(word, programs); });
  const auto is_installed = [](const auto& name) { return !os::find_program(name).empty(); };
  const bool needs_limit =
      library && (named != words.end() || std::ranges::any_of(programs, is_installed));
  const bool needs_all = std::any_of(named, words.end(), cleans_environment);
  const bool is_nested = !os::environment_variable("GPUADMIT_GRANT_ID").empty();
  auto given = command.environment;
  if (const std::string own = inherited("ENV_LD_PRELOAD"); library && !own.empty()) {
    given["LD_PRELOAD"] = with_library(own, *library);
  }
  for (const char* prefix : {"APPTAINER", "SINGULARITY"}) {
    for (const auto& [name, value] : given) {
      if (needs_all || (needs_limit && (name == "LD_PRELOAD" || name == limit::kVariable)) ||
          (is_nested && !inherited("ENV_" + name).empty())) {
        command.environment[cat(prefix, "ENV_", name)] = value;
      }
    }
    if (needs_limit) {
      const std::string own = inherited("_MOUNT");
      command.environment[cat(prefix, "_MOUNT")] =
          cat(own, own.empty() ? "" : "\n", "type=bind,\"src=", *library, "\",\"dst=", *library,
              "\",ro");
    }
  }
}

}  // namespace gpuadmit::cli
