#include "client/kubernetes/limit_files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/cli/run/preload.h"
#include "client/limit/counter_file.h"
#include "client/limit/preload_order.h"

namespace gpuadmit::kubernetes {
namespace {

using limit::Cell;
using limit::CounterFile;

const char* const kInContainer = "/.gpuadmit/";
const char* const kCounters = "counters";
const char* const kPreload = "ld.so.preload";

// A grant's id changes when it is taken again, so the claim's name stands in its place. There is no
// socket, since every container has the file.
std::string variable_of(const ClaimRecord& record) {
  std::string value = cat(record.name(), ",,", kInContainer, kCounters);
  for (const ClaimRecord::Part& part : record.parts()) {
    value += "," + part.uuid();
  }
  return value;
}

Result<std::string> new_counters(const ClaimRecord& record) {
  const auto file = std::make_unique<CounterFile>();
  file->identity.store(limit::identity_of(variable_of(record)));
  file->limit.store(record.parts(0).bytes());
  file->slots_end.store(0);
  file->refused.store(0);
  for (int gpu = 0; gpu < record.parts_size(); ++gpu) {
    for (Cell& used : file->used.at(static_cast<std::size_t>(gpu))) {
      used.store(0);
    }
  }
  return std::string(reinterpret_cast<const char*>(file.get()), sizeof(CounterFile));
}

Result<std::string> read_library() {
  GPUADMIT_ASSIGN(const std::string path, cli::find_limit_library());
  return os::read_file(path, 16 * kMiB);
}

}  // namespace

// A file that is there stays, since running containers have that one. The library is named in
// /etc/ld.so.preload because a variable from CDI would replace the container's own LD_PRELOAD.
Status make_limit_files(const std::string& folder, const ClaimRecord& record,
                        CdiSpec::Edits& edits) {
  const auto add = [&](const std::string& name, const std::string& place, bool is_writable,
                       const std::function<Result<std::string>()>& content) -> Status {
    const std::string path = cat(folder, "/", name);
    if (!os::exists(path)) {
      GPUADMIT_ASSIGN(const std::string bytes, content());
      GPUADMIT_TRY(os::write_durably(path, bytes));
    }
    // A container may run as any user. On the host, the folder keeps them out.
    if (chmod(path.c_str(), is_writable ? 0666 : 0644) != 0) {
      return os::system_error(path);
    }
    CdiSpec::Mount& mount = *edits.add_mounts();
    mount.set_host_path(path);
    mount.set_container_path(place + name);
    for (const char* option : {"bind", is_writable ? "rw" : "ro", "nosuid", "nodev"}) {
      mount.add_options(option);
    }
    return Done{};
  };
  const std::string library(limit::kLibraryName);
  edits.add_env(cat(limit::kVariable, "=", variable_of(record)));
  GPUADMIT_TRY(add(library, kInContainer, false, read_library));
  GPUADMIT_TRY(add(kCounters, kInContainer, true, [&] { return new_counters(record); }));
  return add(kPreload, "/etc/", false, [&] { return cat(kInContainer, library, "\n"); });
}

// It is never mapped here: a container that cut it short would then kill the plugin.
Result<bool> write_limit(const std::string& folder, const ClaimRecord& record, Bytes limit) {
  const std::string path = cat(folder, "/", kCounters);
  const os::Fd file(open(path.c_str(), O_RDWR | O_CLOEXEC));
  if (!file || (lseek(file.get(), 0, SEEK_END) != sizeof(CounterFile) &&
                ftruncate(file.get(), sizeof(CounterFile)) != 0)) {
    return os::system_error(path);
  }
  struct {
    Cell identity, limit, attached;
  } head{};
  static_assert(offsetof(CounterFile, slots_end) == sizeof(head));
  if (pread(file.get(), static_cast<void*>(&head), sizeof(head), 0) < 0) {
    return os::system_error(path);
  }
  const std::uint64_t identity = limit::identity_of(variable_of(record));
  if (head.identity.load() != identity || head.limit.load() != limit) {
    head.identity.store(identity);
    head.limit.store(limit);
    if (pwrite(file.get(), &head, offsetof(CounterFile, attached), 0) < 0) {
      return os::system_error(path);
    }
  }
  return head.attached.load() == 1;
}

Result<Counts> read_counts(const std::string& folder, const ClaimRecord& record) {
  const std::string path = cat(folder, "/", kCounters);
  const os::Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  // Only the pages that are read into become resident.
  static CounterFile copy;
  const auto gpus = std::min(static_cast<std::size_t>(record.parts_size()), limit::kMostGpus);
  const std::size_t size = offsetof(CounterFile, used) + gpus * sizeof(copy.used[0]);
  if (pread(file.get(), static_cast<void*>(&copy), size, 0) != static_cast<ssize_t>(size)) {
    return os::system_error(path);
  }
  Counts counts{copy.raises};
  for (std::size_t gpu = 0; gpu < gpus; ++gpu) {
    counts.used.push_back(copy.used_on(gpu));
  }
  return counts;
}

}  // namespace gpuadmit::kubernetes
