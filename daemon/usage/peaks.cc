#include "daemon/usage/peaks.h"

#include <algorithm>

namespace gpuadmit::usage {
namespace {

// 0 for a run that no sample has seen.
Bytes needed_by(const core::Grant& grant) {
  Bytes peak = 0;
  for (const core::GrantDevice& part : grant.devices) {
    peak = std::max(peak, part.peak_bytes);
  }
  // A run that hit its limit never reached its peak, and may have wanted more after that.
  return grant.refused_bytes == 0
             ? with_margin(peak)
             : std::max(with_margin(std::max(peak, grant.refused_bytes)), grant.bytes / 2 * 3);
}

// A stop at the time limit or for idleness does not count, since some jobs never end otherwise.
bool was_cut_short(const core::Grant& grant) {
  const EndReason reason = grant.end_cause.reason;
  const bool was_stopped =
      grant.recall && grant.recall->cause != core::RecallCause::kTimeLimit && !grant.idle;
  return was_stopped || grant.failed || reason == EndReason::kDeviceFaulted ||
         reason == EndReason::kDeviceReset || reason == EndReason::kRebooted;
}

}  // namespace

Bytes with_margin(Bytes bytes) { return (bytes + bytes / 10 + kMiB - 1) / kMiB * kMiB; }
Bytes without_margin(Bytes bytes) { return bytes / 11 * 10; }

void PeakHistory::restore(std::int64_t key, Peaks peaks) {
  keys_[peaks.uid()][peaks.label()] = key;
  by_key_[key] = std::move(peaks);
}

std::optional<Bytes> PeakHistory::size_for(std::uint32_t uid, const std::string& label) const {
  const auto user = keys_.find(uid);
  if (user == keys_.end() || !user->second.contains(label)) {
    return std::nullopt;
  }
  Bytes most = 0;
  for (const Peaks::Run& run : by_key_.at(user->second.at(label)).runs()) {
    most = std::max(most, run.bytes());
  }
  return most;
}

void PeakHistory::forget(std::int64_t key, std::vector<store::Row>& rows) {
  const Peaks peaks = std::move(by_key_.extract(key).mapped());
  auto& labels = keys_.at(peaks.uid());
  labels.erase(peaks.label());
  if (labels.empty()) {
    keys_.erase(peaks.uid());
  }
  rows.push_back({store::Table::kPeaks, key});
}

void PeakHistory::learn(const core::Grant& grant, std::vector<store::Row>& rows) {
  const std::uint32_t uid = grant.request.owner.uid;
  const std::string& label = grant.request.label;
  const Bytes needed = needed_by(grant);
  if (label.empty() || needed == 0 || !grant.request.pods.empty() || grant.shared_its_holder) {
    return;
  }
  const std::optional<Bytes> known = size_for(uid, label);
  // A run that failed or was stopped may not have come to its peak, so it can only raise the size.
  if (was_cut_short(grant) && needed <= known.value_or(grant.bytes)) {
    return;
  }
  const std::int64_t key = by_key_.empty() ? 1 : by_key_.rbegin()->first + 1;
  Peaks peaks;
  if (known) {
    const std::int64_t old = keys_.at(uid).at(label);
    peaks = by_key_.at(old);
    // A grant that lingers is seen again when it ends.
    if (std::ranges::count(peaks.runs(), static_cast<std::uint64_t>(grant.id), &Peaks::Run::grant) >
        0) {
      return;
    }
    forget(old, rows);
  }
  peaks.set_uid(uid);
  peaks.set_label(label);
  Peaks::Run& run = *peaks.add_runs();
  run.set_grant(static_cast<std::uint64_t>(grant.id));
  run.set_bytes(needed);
  peaks.mutable_runs()->DeleteSubrange(0, std::max(0, peaks.runs_size() - kRunsRemembered));
  rows.push_back({store::Table::kPeaks, key, peaks.SerializeAsString()});
  restore(key, std::move(peaks));
  if (const auto& labels = keys_.at(uid); labels.size() > kMostPeakLabelsPerUser) {
    const auto key_of = [](const auto& one) { return one.second; };
    forget(std::ranges::min_element(labels, {}, key_of)->second, rows);
  } else if (by_key_.size() > kMostPeakLabels) {
    forget(by_key_.begin()->first, rows);
  }
}

}  // namespace gpuadmit::usage
