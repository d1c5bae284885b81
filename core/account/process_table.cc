#include "core/account/process_table.h"

#include <algorithm>

#include "core/device/record.h"

namespace gpuadmit::core {
namespace {

// A stranger is news again once it has moved this far from what was last reported.
constexpr Bytes kNotableChange = kGiB;

bool contains(const Holder& claimant, const GpuProcess& process) {
  const auto* cgroup = std::get_if<Cgroup>(&claimant);
  return cgroup != nullptr ? std::ranges::count(process.cgroups, cgroup->name) > 0
                           : std::ranges::count(process.ancestors, root_of(claimant)) > 0;
}

// Whether `claimant`, which contains the process, comes before `holder`: a process tree before the
// trees above it and before any cgroup, and a cgroup before those that are less deep.
bool is_farther(const Holder& holder, const Holder& claimant, const GpuProcess& process) {
  const auto* held_by = std::get_if<Cgroup>(&holder);
  if (const auto* cgroup = std::get_if<Cgroup>(&claimant)) {
    return held_by != nullptr && std::ranges::find(process.cgroups, cgroup->name) <=
                                     std::ranges::find(process.cgroups, held_by->name);
  }
  const std::vector<ProcessId>& ancestors = process.ancestors;
  return held_by != nullptr || std::find(std::ranges::find(ancestors, root_of(claimant)),
                                         ancestors.end(), root_of(holder)) != ancestors.end();
}

// The holder to which the process moves, or null. One that is in no holder's cgroup stays whose it
// was, since a process that exits is shown in none.
const Holder* holder_by_cgroup(const ProcessTable::Entry& entry, const CgroupHolders& cgroups) {
  if (cgroups.empty() ||
      (entry.holder && (entry.orphan || !std::holds_alternative<Cgroup>(*entry.holder)))) {
    return nullptr;
  }
  for (const std::string& name : entry.process.cgroups) {
    if (const auto found = cgroups.find(name); found != cgroups.end()) {
      return entry.holder == found->second ? nullptr : &found->second;
    }
  }
  return nullptr;
}

}  // namespace

Use ProcessTable::Entry::use() const {
  return {orphan ? UseKind::kOrphan : UseKind::kForeign, process.bytes, process.id.pid,
          process.user, process.name};
}

std::vector<const ProcessTable::Entry*> ProcessTable::claimed(const Claim& claim) const {
  std::vector<const Entry*> found;
  const ProcessId self = root_of(claim.holder);
  const auto is_own = [&](const Entry& one) { return one.holder == claim.holder && !one.orphan; };
  if (const auto listed = entries_.find(self.pid);
      listed != entries_.end() && listed->second.process.id == self && !is_own(listed->second)) {
    found.push_back(&listed->second);
  }
  if (!claim.adopt) {
    return found;
  }
  for (const auto& [pid, entry] : entries_) {
    const bool is_free = !entry.holder || entry.orphan;
    const std::vector<std::string>& cgroups = entry.process.cgroups;
    if (contains(claim.holder, entry.process)
            ? !is_own(entry) && (is_free || is_farther(*entry.holder, claim.holder, entry.process))
            : is_free && std::ranges::find_first_of(cgroups, claim.more_cgroups) != cgroups.end()) {
      found.push_back(&entry);
    }
  }
  return found;
}

Bytes ProcessTable::claimed_bytes(const Claim& claim) const {
  Bytes bytes = 0;
  for (const Entry* entry : claimed(claim)) {
    bytes += entry->process.bytes;
  }
  return bytes;
}

bool ProcessTable::would_leave(const Entry& entry, const Holder& holder, const Claim& claim) {
  return entry.process.id == root_of(claim.holder) ||
         is_farther(holder, claim.holder, entry.process);
}

void ProcessTable::move(const std::vector<const Entry*>& processes, const Holder& to) {
  for (const Entry* one : processes) {
    Entry& entry = entries_.at(one->process.id.pid);
    entry.holder = to;
    entry.orphan = false;
  }
  ++revision_;
}

void ProcessTable::rename(const Holder& from, const Holder& to) {
  for (auto& [pid, entry] : entries_) {
    entry.holder = entry.holder == from ? to : entry.holder;
  }
}

void ProcessTable::leave_behind(const Holder& holder, std::uint64_t last_sample_begun) {
  for (auto& [pid, entry] : entries_) {
    if (entry.holder == holder && !entry.orphan) {
      entry.orphan = true;
      entry.left_at = last_sample_begun;
    }
  }
  ++revision_;
}

ProcessTable::Entry ProcessTable::attribute(GpuProcess process, const Assign& assign) const {
  process.bytes = std::min(process.bytes, kMaxDeviceBytes);
  if (const auto known = entries_.find(process.id.pid); known != entries_.end()) {
    Entry entry = known->second;
    if (process.id.start_ticks == 0) {
      entry.process.bytes = process.bytes;
      return entry;
    }
    if (entry.process.id == process.id) {
      entry.process = std::move(process);
      return entry;
    }
  }
  Entry entry{.process = std::move(process)};
  const auto inherits_from = [&](const ProcessId& ancestor) {
    if (assign(entry, ProcessTree{ancestor})) {
      return true;
    }
    const auto listed = entries_.find(ancestor.pid);
    entry.orphan =
        listed != entries_.end() && listed->second.process.id == ancestor && listed->second.orphan;
    return entry.orphan;
  };
  if (!inherits_from(entry.process.id)) {
    std::ignore = std::ranges::find_if(entry.process.ancestors, inherits_from);
  }
  return entry;
}

bool ProcessTable::update(const Sample& sample, const Assign& assign, const CgroupHolders& cgroups,
                          std::vector<Use>& news) {
  // Most samples show what the last one did, and then no entry needs to be copied.
  const auto stays = [&](const GpuProcess& process, const auto& known) {
    const Entry& entry = known.second;
    return process == entry.process && !(entry.orphan && entry.holder) &&
           holder_by_cgroup(entry, cgroups) == nullptr;
  };
  if (std::ranges::equal(sample.processes, entries_, stays)) {
    return false;
  }
  std::map<std::uint32_t, Entry> listed;
  for (const GpuProcess& process : sample.processes) {
    if (const std::uint32_t pid = process.id.pid; pid != 0) {
      listed.emplace(pid, attribute(process, assign));
    }
  }
  for (const auto& [pid, entry] : entries_) {
    if (!entry.holder && entry.reported > 0 && !listed.contains(pid)) {
      news.emplace_back(entry.use()).bytes = 0;
    }
  }
  for (auto& [pid, entry] : listed) {
    if (entry.orphan && entry.left_at < sample.serial) {
      entry.holder.reset();
    }
    if (const Holder* holder = holder_by_cgroup(entry, cgroups)) {
      entry.holder = *holder;
      entry.orphan = false;
    }
    const Bytes bytes = entry.process.bytes;
    const Bytes moved = std::max(bytes, entry.reported) - std::min(bytes, entry.reported);
    if (!entry.holder && (moved >= kNotableChange || (moved > 0 && entry.reported == 0))) {
      entry.reported = bytes;
      news.push_back(entry.use());
    }
  }
  if (listed == entries_) {
    return false;
  }
  const std::vector<Attribution> before = attributions();
  entries_ = std::move(listed);
  revision_ += attributions() == before ? 0U : 1U;
  return true;
}

std::vector<Attribution> ProcessTable::attributions() const {
  std::vector<Attribution> all;
  all.reserve(entries_.size());
  for (const auto& [pid, entry] : entries_) {
    all.push_back({entry.process.id, std::nullopt, entry.orphan});
    if (entry.holder && !entry.orphan) {
      all.back().holder = root_of(*entry.holder);
    }
  }
  return all;
}

// A cgroup's process comes back as an orphan, and the first sample returns it to its cgroup.
void ProcessTable::restore(const std::vector<Attribution>& attributions, const Assign& assign) {
  for (const Attribution& one : attributions) {
    Entry& entry = entries_[one.process.pid] = {.process = {.id = one.process}};
    if (!assign(entry, ProcessTree{one.process}) &&
        !(one.holder && assign(entry, ProcessTree{*one.holder}))) {
      entry.orphan = one.orphan || one.holder;
    }
  }
}

}  // namespace gpuadmit::core
