// Whose each GPU process is. It is decided when the process is first listed and then kept, because
// ancestry is lost when a parent exits. Only a new grant or the end of the last one moves it.
#include <algorithm>
#include <utility>

#include "core/account/account.h"
#include "core/device/capacity.h"

namespace gpuadmit::core {
namespace {

// A stranger is news again once it has moved this far from what was last reported.
constexpr Bytes kNotableChange = kGiB;

// Whether `holder` lies above `claimant` among the process's ancestors.
bool is_farther(const HolderId& holder, const ProcessId& claimant, const GpuProcess& process) {
  const std::vector<ProcessId>& ancestors = process.ancestors;
  return std::find(std::ranges::find(ancestors, claimant), ancestors.end(), holder.process) !=
         ancestors.end();
}

}  // namespace

Use Account::use_of(const Tracked& tracked) {
  const GpuProcess& process = tracked.process;
  return {tracked.orphan ? UseKind::kOrphan : UseKind::kForeign, process.bytes, process.id.pid,
          process.user, process.name};
}

// The listed processes that a grant would move to the claimant: itself, and if it adopts, each
// descendant that no nearer holder has.
std::vector<const Account::Tracked*> Account::claimed(const Claim& claim) const {
  std::vector<const Tracked*> found;
  const ProcessId& self = claim.holder.process;
  const auto is_own = [&](const Tracked& one) { return one.holder == claim.holder && !one.orphan; };
  if (const auto listed = processes_.find(self.pid);
      listed != processes_.end() && listed->second.process.id == self && !is_own(listed->second)) {
    found.push_back(&listed->second);
  }
  if (!claim.adopt) {
    return found;
  }
  for (const auto& [pid, tracked] : processes_) {
    const std::vector<ProcessId>& ancestors = tracked.process.ancestors;
    if (std::ranges::find(ancestors, self) != ancestors.end() && !is_own(tracked) &&
        (!tracked.holder || tracked.orphan || is_farther(*tracked.holder, self, tracked.process))) {
      found.push_back(&tracked);
    }
  }
  return found;
}

// Where the listed processes that move would end up, after a grant to `first` and one to `second`.
std::map<const Account::Tracked*, HolderId> Account::claimed_in_turn(const Prospect* first,
                                                                     const Prospect& second) const {
  std::map<const Tracked*, HolderId> moved;
  if (first != nullptr) {
    for (const Tracked* tracked : claimed(first->claim)) {
      moved.emplace(tracked, first->claim.holder);
    }
  }
  const HolderId& claimant = second.claim.holder;
  for (const Tracked* tracked : claimed(second.claim)) {
    HolderId& holder = moved.try_emplace(tracked, claimant).first->second;
    if (tracked->process.id == claimant.process ||
        is_farther(holder, claimant.process, tracked->process)) {
      holder = claimant;
    }
  }
  return moved;
}

Account::Tracked Account::attribute(GpuProcess process) const {
  if (const auto known = processes_.find(process.id.pid); known != processes_.end()) {
    Tracked tracked = known->second;
    if (process.id.start_ticks == 0) {
      tracked.process.bytes = process.bytes;
      return tracked;
    }
    if (tracked.process.id == process.id) {
      tracked.process = std::move(process);
      return tracked;
    }
  }
  Tracked tracked{.process = std::move(process)};
  const auto inherits_from = [&](const ProcessId& ancestor) {
    if (const auto held = holdings_.find({ancestor}); held != holdings_.end()) {
      tracked.holder = held->first;
      tracked.orphan = held->second.live.count == 0;
      tracked.left_at = held->second.changed_at;
      return true;
    }
    const auto listed = processes_.find(ancestor.pid);
    tracked.orphan = listed != processes_.end() && listed->second.process.id == ancestor &&
                     listed->second.orphan;
    return tracked.orphan;
  };
  if (!inherits_from(tracked.process.id)) {
    for (const ProcessId& ancestor : tracked.process.ancestors) {
      if (inherits_from(ancestor)) {
        break;
      }
    }
  }
  return tracked;
}

// Whether processes that the holder's ended grants left behind would stay behind after a new one.
// Their use must not pass for that of the new grant, which has yet to allocate.
bool Account::begins_anew(const HolderId& holder, const std::vector<const Tracked*>& taken) const {
  const auto found = holdings_.find(holder);
  return found != holdings_.end() && found->second.live.count == 0 &&
         std::cmp_greater(found->second.listed,
                          std::ranges::count_if(
                              taken, [&](const Tracked* one) { return one->holder == holder; }));
}

void Account::set_past_aside(const HolderId& holder) {
  const HolderId past{holder.process, GrantId{++pasts_}};
  auto holding = holdings_.extract(holder);
  holding.key() = past;
  holdings_.insert(std::move(holding));
  for (HeldBack& held : held_back_) {
    held.share.holder = held.share.holder == holder ? past : held.share.holder;
  }
  for (auto& [pid, tracked] : processes_) {
    tracked.holder = tracked.holder == holder ? past : tracked.holder;
  }
}

void Account::leave_behind(const HolderId& holder) {
  for (auto& [pid, tracked] : processes_) {
    if (tracked.holder == holder && !tracked.orphan) {
      tracked.orphan = true;
      tracked.left_at = begun_;
    }
  }
  ++revision_;
}

// Lets go of what was held back before the sample with this serial began.
void Account::settle(std::uint64_t serial) {
  for (; holds_back() && held_back_.front().begun < serial; held_back_.pop_front()) {
    const Share& share = held_back_.front().share;
    Holding& holding = holdings_.at(share.holder);
    holding.held = {holding.held.bytes - share.bytes, holding.held.processes - share.processes,
                    holding.held.count - 1};
    if (holding.held.count == 0 && holding.live.count == 0) {
      holdings_.erase(share.holder);
    }
  }
  for (auto& [pid, tracked] : processes_) {
    if (tracked.orphan && tracked.left_at < serial) {
      tracked.holder.reset();
    }
  }
}

std::vector<Use> Account::apply(Sample sample) {
  // Bytes that the later sample settled could be missing from this one, and so be charged nowhere.
  if (sample.serial < applied_) {
    return {};
  }
  applied_ = std::min(sample.serial, begun_);
  const std::vector<Attribution> before = attributions();
  std::map<std::uint32_t, Tracked> listed;
  Bytes total = 0;
  for (GpuProcess& process : sample.processes) {
    process.bytes = std::min(process.bytes, kMaxDeviceBytes);
    total += process.bytes;
    if (const std::uint32_t pid = process.id.pid; pid != 0) {
      listed.emplace(pid, attribute(std::move(process)));
    }
  }
  std::vector<Use> news;
  for (auto& [pid, tracked] : processes_) {
    if (!tracked.holder && tracked.reported > 0 && !listed.contains(pid)) {
      tracked.process.bytes = 0;
      news.push_back(use_of(tracked));
    }
  }
  processes_ = std::move(listed);
  free_ = std::min(sample.free_bytes.value_or(saturating_sub(record_->facts.visible_bytes, total)),
                   kMaxDeviceBytes);
  settle(sample.serial);
  recount();

  for (auto& [pid, tracked] : processes_) {
    const Bytes bytes = tracked.process.bytes;
    const Bytes moved = std::max(bytes, tracked.reported) - std::min(bytes, tracked.reported);
    if (!tracked.holder && (moved >= kNotableChange || (moved > 0 && tracked.reported == 0))) {
      tracked.reported = bytes;
      news.push_back(use_of(tracked));
    }
  }
  revision_ += attributions() == before ? 0U : 1U;
  return news;
}

std::vector<Attribution> Account::attributions() const {
  std::vector<Attribution> all;
  all.reserve(processes_.size());
  for (const auto& [pid, tracked] : processes_) {
    all.push_back({tracked.process.id, std::nullopt, tracked.orphan});
    if (tracked.holder && !tracked.orphan) {
      all.back().holder = tracked.holder->process;
    }
  }
  return all;
}

void Account::restore(const std::vector<Attribution>& attributions) {
  for (const Attribution& one : attributions) {
    Tracked tracked{.process = {.id = one.process}};
    if (holdings_.contains({one.process})) {
      tracked.holder = HolderId{one.process};
    } else if (one.holder && holdings_.contains({*one.holder})) {
      tracked.holder = HolderId{*one.holder};
    } else {
      tracked.orphan = one.orphan || one.holder;
    }
    processes_[one.process.pid] = std::move(tracked);
  }
  recount();
}

}  // namespace gpuadmit::core
