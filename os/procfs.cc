#include "os/procfs.h"

#include "core/base/check.h"
#include "os/files.h"

namespace gpuadmit::os {
namespace {

// Deeper than any real tree. It also ends a walk that pid reuse has bent into a circle.
constexpr std::size_t kMostAncestors = 256;

// Places in /proc/PID/stat, counted from the field after the name.
enum StatField { kState = 0, kParent = 1, kFlags = 6, kThreads = 17, kStartTicks = 19 };

std::string path_of(std::uint32_t pid, std::string_view file) {
  return cat("/proc/", pid, "/", file);
}

std::vector<std::uint32_t> numbers_in(std::string_view text) {
  std::vector<std::uint32_t> numbers;
  for (const std::string_view word : split(text, " \t")) {
    numbers.push_back(parse_integer<std::uint32_t>(word).value_or(0));
  }
  return numbers;
}

// The outermost ancestor, or the process itself, that lies `depth` namespaces deep or more.
std::uint32_t outermost(std::uint32_t pid, std::size_t depth) {
  if (const auto stat = read_stat(pid)) {
    for (const core::ProcessId& ancestor : ancestors_of(*stat)) {
      const auto status = read_status(ancestor.pid);
      if (!status || status->pids.size() < depth) {
        break;
      }
      pid = ancestor.pid;
    }
  }
  return pid;
}

// An unprivileged daemon may not read other users' namespace links. Without them, processes count
// as neighbours only if they descend from one process in the namespace.
bool share_namespace(std::uint32_t a, std::uint32_t b, std::size_t depth) {
  const std::string link = read_link(path_of(a, "ns/pid"));
  return (!link.empty() && link == read_link(path_of(b, "ns/pid"))) ||
         outermost(a, depth) == outermost(b, depth);
}

}  // namespace

Result<ProcessStat> parse_stat(std::string_view text) {
  // The name may hold spaces and parentheses itself, so the fields start after the last one.
  const std::size_t open = text.find('(');
  const std::size_t close = text.rfind(')');
  if (open != std::string_view::npos && close != std::string_view::npos && open < close) {
    const std::vector<std::string_view> fields = split(text.substr(close + 1), " ");
    if (fields.size() > kStartTicks) {
      constexpr std::uint32_t kForkNoExec = 0x40;
      const auto pid = parse_integer<std::uint32_t>(trim(text.substr(0, open)));
      const auto parent = parse_integer<std::uint32_t>(fields[kParent]);
      const auto flags = parse_integer<std::uint32_t>(fields[kFlags]);
      const auto start = parse_integer<std::uint64_t>(fields[kStartTicks]);
      if (pid && parent && flags && start) {
        // A process lives on in its other threads when its first is a zombie.
        return ProcessStat{{*pid, *start},
                           *parent,
                           printable(text.substr(open + 1, close - open - 1)),
                           (*flags & kForkNoExec) != 0,
                           (fields[kState] == "Z" || fields[kState] == "X") &&
                               (fields[kThreads] == "1" || fields[kThreads] == "0")};
      }
    }
  }
  return failure(ErrorCode::kInternal, "cannot read this line of /proc: ", quote(text));
}

Result<ProcessStat> read_stat(std::uint32_t pid) {
  GPUADMIT_ASSIGN(const std::string text, read_file(path_of(pid, "stat")));
  return parse_stat(text);
}

Result<ProcessStatus> read_status(std::uint32_t pid) {
  GPUADMIT_ASSIGN(const std::string text, read_file(path_of(pid, "status")));
  const std::vector<std::uint32_t> uids = numbers_in(field_of(text, "Uid"));
  if (uids.size() < 2) {
    return failure(ErrorCode::kInternal, path_of(pid, "status"), " names no user");
  }
  ProcessStatus status{uids[0], uids[1], numbers_in(field_of(text, "NSpid"))};
  if (status.pids.empty()) {
    status.pids = {pid};
  }
  return status;
}

std::vector<core::ProcessId> ancestors_of(const ProcessStat& process) {
  std::vector<core::ProcessId> ancestors;
  for (std::uint32_t pid = process.parent; pid != 0 && ancestors.size() < kMostAncestors;) {
    const auto stat = read_stat(pid);
    if (!stat || stat->id.start_ticks > process.id.start_ticks) {
      break;
    }
    ancestors.push_back(stat->id);
    pid = stat->parent;
  }
  return ancestors;
}

std::vector<std::uint32_t> all_pids() {
  std::vector<std::uint32_t> pids;
  if (const auto names = list_directory("/proc")) {
    for (const std::string& name : *names) {
      if (const auto pid = parse_integer<std::uint32_t>(name)) {
        pids.push_back(*pid);
      }
    }
  }
  return pids;
}

std::vector<std::uint32_t> descendants_of(std::uint32_t pid) {
  std::vector<std::uint32_t> found = {pid};
  for (std::size_t next = 0; next < found.size(); ++next) {
    const std::string threads = cat("/proc/", found[next], "/task/");
    const auto names = list_directory(threads);
    for (const std::string& thread : names ? *names : std::vector<std::string>()) {
      const Result<std::string> list = read_file(cat(threads, thread, "/children"));
      for (const std::string_view word : split(list ? std::string_view(*list) : "", " ")) {
        if (const auto child = parse_integer<std::uint32_t>(word)) {
          found.push_back(*child);
        }
      }
    }
  }
  found.erase(found.begin());
  return found;
}

Result<std::uint32_t> translate_pid(std::uint32_t viewer, std::uint32_t pid) {
  GPUADMIT_ASSIGN(const ProcessStatus own, read_status(viewer));
  const std::size_t depth = own.pids.size();
  if (depth == 1) {
    return pid;
  }
  for (const std::uint32_t candidate : all_pids()) {
    const auto status = read_status(candidate);
    if (status && status->pids.size() >= depth && status->pids[depth - 1] == pid &&
        share_namespace(viewer, candidate, depth)) {
      return candidate;
    }
  }
  return system_error(cat("pid ", pid), ESRCH);
}

std::string read_boot_id() {
  const auto text = read_file("/proc/sys/kernel/random/boot_id");
  return text ? printable(trim(*text)) : "";
}

std::string_view field_of(std::string_view text, std::string_view key) {
  for (const std::string_view line : split(text, "\n")) {
    if (line.starts_with(key) && line.substr(key.size()).starts_with(':')) {
      return trim(line.substr(key.size() + 1));
    }
  }
  return {};
}

}  // namespace gpuadmit::os
