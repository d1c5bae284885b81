#include "daemon/coordinator/cgroup_watch.h"

#include "core/base/text.h"
#include "daemon/base/loop.h"
#include "os/cgroupfs.h"

namespace gpuadmit::daemon {
namespace {

// The inode of the request's cgroup, or 0 where that is gone or has not come yet. A later cgroup of
// the same name does not count. Where the folders cannot be read, the known inode stays.
std::uint64_t present_inode(const core::Request& request, std::string_view only) {
  const std::uint64_t known = request.cgroup_inode;
  if (request.cgroup.empty() || !request.pods.empty() ||
      (!only.empty() && request.cgroup != only)) {
    return known;
  }
  const auto folders = os::cgroup_folders(request.cgroup);
  if (!folders || std::ranges::count(*folders, known, &os::CgroupFolder::inode) > 0) {
    return known;
  }
  return known == 0 && !folders->empty() ? folders->front().inode : 0;
}

}  // namespace

void check_cgroups(core::Ledger& ledger, std::string_view only) {
  std::map<core::GrantId, std::uint64_t> changed;
  for (const auto& [id, grant] : ledger.grants()) {
    if (const auto inode = present_inode(grant.request, only);
        inode != grant.request.cgroup_inode) {
      changed[id] = inode;
    }
  }
  for (const auto& [id, inode] : changed) {
    inode == 0 ? ledger.leave(id, {EndReason::kCgroupRemoved}, now())
               : ledger.see_cgroup(id, inode);
  }

  std::map<core::Arrival, std::string> to_dismiss;
  for (const auto& [rank, waiter] : ledger.queue()) {
    const core::Request& request = waiter.request;
    if (!waiter.grows && request.cgroup_inode != 0 && present_inode(request, only) == 0) {
      to_dismiss[waiter.arrival] = request.cgroup;
    }
  }
  for (const auto& [arrival, cgroup] : to_dismiss) {
    ledger.dismiss(arrival,
                   {RefusalReason::kGrantEnded, false,
                    cat("the cgroup ", quote(cgroup), " was removed while its request waited")});
  }
}

}  // namespace gpuadmit::daemon
