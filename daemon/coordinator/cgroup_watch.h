// Ends the grants and waiters of cgroups that have been removed. The kernel tells of that only in
// cgroup v2, so the folders are looked at, once for each interval.
#pragma once

#include "core/ledger.h"

namespace gpuadmit::daemon {

// With `only`, no cgroup of another name is looked at.
void check_cgroups(core::Ledger& ledger, std::string_view only = "");

}  // namespace gpuadmit::daemon
