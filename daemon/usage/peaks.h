// What each user's last runs with each label needed, from which `--mem auto` takes its size.
#pragma once

#include <map>

#include "core/grants/grant.h"
#include "daemon/store/database.h"
#include "daemon/usage/usage.pb.h"

namespace gpuadmit::usage {

inline constexpr int kRunsRemembered = 5;
// Past these, the label that has gone longest without a run is forgotten.
inline constexpr std::size_t kMostPeakLabelsPerUser = 256;
inline constexpr std::size_t kMostPeakLabels = 32768;

// A tenth more, since a sample can miss the true peak.
Bytes with_margin(Bytes bytes);
Bytes without_margin(Bytes bytes);

class PeakHistory {
 public:
  // In the order of their keys.
  void restore(std::int64_t key, Peaks peaks);
  // For a grant whose holder has gone. Adds the rows that this changes.
  void learn(const core::Grant& grant, std::vector<store::Row>& rows);
  [[nodiscard]] std::optional<Bytes> size_for(std::uint32_t uid, const std::string& label) const;

 private:
  void forget(std::int64_t key, std::vector<store::Row>& rows);

  std::map<std::int64_t, Peaks> by_key_;
  std::map<std::uint32_t, std::map<std::string, std::int64_t>> keys_;  // by uid and label
};

}  // namespace gpuadmit::usage
