// How an account takes in a sample.
#include <utility>

#include "core/account/account.h"

namespace gpuadmit::core {

ProcessTable::Assign Account::assign() const {
  return [this](ProcessTable::Entry& entry, const Holder& holder) {
    const auto found = holdings_.find(holder);
    if (found != holdings_.end()) {
      entry.holder = holder;
      entry.orphan = found->second.live.count == 0;
      entry.left_at = found->second.changed_at;
    }
    return found != holdings_.end();
  };
}

// A sample shows the truth about the bytes that were held back before it began.
void Account::let_go_held_back(std::uint64_t serial) {
  for (; holds_back() && held_back_.front().begun < serial; held_back_.pop_front()) {
    const Share& share = held_back_.front().share;
    Holding& holding = holdings_.at(share.holder);
    holding.held = {holding.held.bytes - share.bytes, holding.held.processes - share.processes,
                    holding.held.count - 1};
    if (holding.held.count == 0 && holding.live.count == 0) {
      holdings_.erase(share.holder);
    }
  }
}

bool Account::apply(const Sample& sample, std::vector<Use>& news, const CgroupHolders& cgroups) {
  // Bytes that the later sample let go could be missing from this one, and so be charged nowhere.
  const std::uint64_t serial = sample.serial;
  if (serial < applied_) {
    return false;
  }
  newcomers_most_ = {};
  applied_ = std::min(serial, begun_);
  const auto before = std::pair(free_.bytes(), std::exchange(mps_serves_, sample.mps_serves));
  mps_has_served_ = mps_has_served_ || mps_serves_;
  free_.read(*record_, sample);
  const bool has_news = processes_.update(sample, assign(), cgroups, news) || holds_back();
  if (has_news) {
    let_go_held_back(serial);
    recount();
  }
  const Bytes unallocated = sums_[index(View::kNow)].unallocated;
  free_.set_against(*record_, holdings_.empty() ? std::nullopt : std::optional(unallocated));
  return has_news || before != std::pair(free_.bytes(), mps_serves_);
}

void Account::restore(const std::vector<Attribution>& attributions, Bytes use_without_holders) {
  processes_.restore(attributions, assign());
  free_.restore(use_without_holders);
  recount();
}

void Account::recount() {
  newcomers_most_ = {};
  for (auto& [holder, holding] : holdings_) {
    holding.measured = holding.listed = 0;
  }
  orphans_ = foreign_ = stranger_contexts_ = 0;
  for (const auto& [pid, entry] : processes_.by_pid()) {
    const Bytes bytes = entry.process.bytes;
    if (entry.holder) {
      Holding& holding = holdings_.at(*entry.holder);
      holding.measured += bytes;
      ++holding.listed;
    } else {
      (entry.orphan ? orphans_ : foreign_) += bytes;
      stranger_contexts_ += entry.contexts();
    }
  }
  sums_ = {};
  for (const auto& [holder, holding] : holdings_) {
    for (const View view : kViews) {
      sums_[index(view)] += charge(holding, view);
    }
  }
}

}  // namespace gpuadmit::core
