#include "client/kubernetes/publisher.h"

#include <algorithm>

namespace gpuadmit::kubernetes {
namespace {

// A restart of the daemon is over sooner, and so causes no write.
constexpr Duration kLongestSilence = std::chrono::seconds(10);
constexpr Duration kLongestPause = std::chrono::seconds(8);

}  // namespace

Publisher::Publisher(const Options& options, const ApiServer& api, ClaimGrants& grants)
    : grants_(grants), offers_(options.rise_delay), slices_(api, options.node) {}

Result<std::vector<Offer>> Publisher::offers_for(v1::GetStatusResponse status,
                                                 Clock::time_point now) {
  driver_failures_.note(status.driver_problem().empty() ? Status(Done{})
                                                        : invalid(status.driver_problem()));
  if (const std::string summary = summary_of(status); summary != summary_) {
    GPUADMIT_ASSIGN(records_, grants_.gpus());
    GPUADMIT_ASSIGN(unclaimed_, grants_.unclaimed(status));
    summary_ = summary;
  }
  // What pods hold beyond their claims counts as the host's own use.
  for (v1::DeviceStatus& gpu : *status.mutable_devices()) {
    const Unclaimed& unclaimed = unclaimed_[gpu.uuid()];
    gpu.set_pod_bytes(saturating_sub(gpu.pod_bytes(), unclaimed.bytes));
    gpu.set_pod_grants(gpu.pod_grants() - std::min(gpu.pod_grants(), unclaimed.grants));
  }
  answered_at_ = now;
  return offers_.update(status, records_, now);
}

void Publisher::follow(const Result<v1::GetStatusResponse>& status, Clock::time_point now) {
  const auto offers = status ? offers_for(*status, now) : status.error();
  if (now < next_try_ || (!offers && now - answered_at_ < kLongestSilence)) {
    return;
  }
  const Status written = offers ? slices_.publish(*offers, now)
                                : slices_.withdraw_all("the daemon does not answer", now);
  pause_ =
      failures_.note(written) ? Duration() : std::min(2 * pause_ + Duration(500), kLongestPause);
  next_try_ = now + pause_;
}

}  // namespace gpuadmit::kubernetes
