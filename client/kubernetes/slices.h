// Keeps the node's ResourceSlices the same as its offers, and calls nobody while they are.
// Each GPU has a slice and a pool of its own: given two GPUs in one, the scheduler of 1.34 never
// uses the second once the first is full.
#pragma once

#include <mutex>

#include "client/kubernetes/api_server.h"
#include "client/kubernetes/offers.h"

namespace gpuadmit::kubernetes {

class Slices {
 public:
  Slices(const ApiServer& api, std::string node);

  Status publish(const std::vector<Offer>& offers, Clock::time_point now);
  Status withdraw_all(const std::string& why, Clock::time_point now);

 private:
  [[nodiscard]] std::string selection() const;
  [[nodiscard]] Slice slice_of(const Offer& offer) const;
  [[nodiscard]] bool is_news(const Event& event) const;
  Status read_if_stale();
  Status write(Slice slice, Clock::time_point now);

  const ApiServer& api_;
  const std::string node_;
  std::map<std::string, Slice> live_;  // as the API server has them, by name
  bool is_stale_ = true;
  std::optional<std::vector<Offer>> matched_;  // the offers that those are known to agree with
  std::optional<Clock::time_point> sharing_dropped_at_;
  std::mutex mutex_;
  std::vector<Event> events_;
  std::jthread watch_;
};

}  // namespace gpuadmit::kubernetes
