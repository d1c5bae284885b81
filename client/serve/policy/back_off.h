// The pause before a model whose engine has failed is started again.
#pragma once

#include <algorithm>

#include "core/base/time.h"

namespace gpuadmit::serve {

class BackOff {
 public:
  static constexpr Duration kLongest = std::chrono::seconds(60);

  // Returns the pause: none after the first failure in a row, and then 1, 2, 4... seconds.
  Duration count_failure(core::Instant now) {
    Duration pause{};
    if (++failures_ > 1) {
      pause = std::min<Duration>(std::chrono::seconds(1 << std::min(failures_ - 2, 8U)), kLongest);
    }
    pause_until(now + pause);
    return pause;
  }
  void forget_failures() { failures_ = 0; }
  void pause_until(core::Instant when) { until_ = when; }
  [[nodiscard]] core::Instant until() const { return until_; }

 private:
  unsigned failures_ = 0;
  core::Instant until_;
};

}  // namespace gpuadmit::serve
