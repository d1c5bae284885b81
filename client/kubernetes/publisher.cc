#include "client/kubernetes/publisher.h"

#include <algorithm>

namespace gpuadmit::kubernetes {
namespace {

// A restart of the daemon is over sooner, and so causes no write.
constexpr Duration kLongestSilence = std::chrono::seconds(10);
constexpr Duration kSlowestRetry = std::chrono::seconds(8);

}  // namespace

Publisher::Publisher(const Options& options, const ApiServer& api, ClaimGrants& daemon)
    : daemon_(daemon), offers_(options.rise_delay), slices_(api, options.node) {}

Status Publisher::read_records(const v1::GetStatusResponse& status) {
  std::vector<std::uint64_t> generations = {status.backend_health_generation()};
  for (const v1::DeviceStatus& gpu : status.devices()) {
    generations.push_back(gpu.device_health_generation());
  }
  if (generations != generations_) {
    GPUADMIT_ASSIGN(records_, daemon_.gpus());
    generations_ = generations;
  }
  return Done{};
}

void Publisher::follow(const Result<v1::GetStatusResponse>& status, Clock::time_point now) {
  const Status known = status ? read_records(*status) : status.error();
  std::vector<Offer> offers;
  if (known) {
    answered_at_ = now;
    offers = offers_.update(*status, records_, now);
  }
  if (now < next_try_ || (!known && now - answered_at_ < kLongestSilence)) {
    return;
  }
  const Status written = known ? slices_.publish(offers, now)
                               : slices_.withdraw_all("the daemon does not answer", now);
  pause_ =
      trouble_.note(written) ? Duration() : std::min(2 * pause_ + Duration(500), kSlowestRetry);
  next_try_ = now + pause_;
}

}  // namespace gpuadmit::kubernetes
