#include "daemon/process/holder_lookup.h"

#include <atomic>

#include "core/base/check.h"
#include "daemon/process/process_watch.h"
#include "daemon/process/users.h"
#include "os/cgroupfs.h"

namespace gpuadmit::daemon {
namespace {

Result<NamedHolder> find_process(const Caller& caller, std::uint32_t pid) {
  GPUADMIT_ASSIGN(Process process, caller.bindable(pid));
  auto pidfd = ProcessWatch::open(process.id);
  return NamedHolder{process.owner, std::move(process), pidfd ? *std::move(pidfd) : os::Fd()};
}

// A path matches in any hierarchy, so its owner is one who owns it in each that has it.
Result<NamedHolder> find_cgroup(const Caller& caller, const std::string& text) {
  const Result<std::string> path = os::cgroup_path(text);
  const auto folders = path ? os::cgroup_folders(*path) : path.error();
  if (!folders) {
    return prefixed("cgroup", folders.error());
  }
  NamedHolder named{.owner = caller.owner, .cgroup = *path};
  if (folders->empty()) {
    GPUADMIT_TRY(
        caller.require_admin(cat("bind a grant to ", quote(*path), ", which does not exist")));
    return named;
  }
  for (const os::CgroupFolder& folder : *folders) {
    if (!caller.owner.may_act_for({folder.uid})) {
      GPUADMIT_TRY(
          caller.require_admin(cat("bind a grant to a cgroup of ", user_name(folder.uid))));
    }
  }
  named.owner = {folders->front().uid, user_name(folders->front().uid)};
  named.cgroup_inode = folders->front().inode;
  return named;
}

}  // namespace

Loop::Task HolderLookup::find(Caller caller, std::uint32_t pid, std::string cgroup,
                              std::function<void(Result<NamedHolder>&)> on_found) {
  const auto cancelled = std::make_shared<std::atomic<bool>>(false);
  worker_.post([this, cancelled, caller = std::move(caller), pid, cgroup = std::move(cgroup),
                on_found = std::move(on_found)]() mutable {
    if (*cancelled) {
      return;
    }
    const auto found = std::make_shared<Result<NamedHolder>>(
        cgroup.empty() ? find_process(caller, pid) : find_cgroup(caller, cgroup));
    if (*found && (*found)->owner.uid != caller.owner.uid) {
      (*found)->owner.groups = groups_of((*found)->owner.uid);
    }
    loop_.post([cancelled, found, on_found = std::move(on_found)] {
      if (!*cancelled) {
        on_found(*found);
      }
    });
  });
  return [cancelled] { *cancelled = true; };
}

}  // namespace gpuadmit::daemon
