#include "client/cli/run/preload.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>

#include "client/cli/engines/argv.h"
#include "client/limit/counter_file.h"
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

std::string joined(const std::string& first, std::string_view separator,
                   const std::string& second) {
  return cat(first, first.empty() || second.empty() ? "" : separator, second);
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

// The user's own libraries come first, as they did, and reach the driver through ours.
void preload(const std::string& library, os::Command& command) {
  const std::string own = os::environment_variable("LD_PRELOAD");
  const std::vector<std::string_view> all = split(own, ": ");
  Argv entries(all.begin(), all.end());
  std::erase_if(entries, [](const auto& one) { return base_name(one) == limit::kLibraryName; });
  entries.push_back(library);
  command.environment["LD_PRELOAD"] = join(entries, ":");
  // A program that is built with AddressSanitizer would abort, since that is no longer first.
  command.environment["ASAN_OPTIONS"] =
      joined("verify_asan_link_order=0", ":", os::environment_variable("ASAN_OPTIONS"));
}

void pass_into_apptainer(const std::optional<std::string>& library, os::Command& command) {
  const Argv programs = {"apptainer", "singularity"};
  const Argv words = script_of(command.arguments).value_or(command.arguments);
  const bool is_named =
      std::ranges::any_of(words, [&](const auto& word) { return is_one_of(word, programs); });
  const auto is_installed = [](const auto& name) { return !os::find_program(name).empty(); };
  if (!is_named && !(library && std::ranges::any_of(programs, is_installed))) {
    return;
  }
  const auto inherited = [](const char* ending) {
    const std::string newer = os::environment_variable(cat("APPTAINER", ending).c_str());
    return newer.empty() ? os::environment_variable(cat("SINGULARITY", ending).c_str()) : newer;
  };
  auto given = command.environment;
  if (const std::string own = inherited("ENV_LD_PRELOAD"); library && !own.empty()) {
    given["LD_PRELOAD"] = joined(own, ":", *library);
  }
  for (const char* prefix : {"APPTAINER", "SINGULARITY"}) {
    for (const auto& [name, value] : given) {
      command.environment[cat(prefix, "ENV_", name)] = value;
    }
    if (library) {
      command.environment[cat(prefix, "_MOUNT")] =
          joined(inherited("_MOUNT"), "\n",
                 cat("type=bind,\"src=", *library, "\",\"dst=", *library, "\",ro"));
    }
  }
}

}  // namespace gpuadmit::cli
