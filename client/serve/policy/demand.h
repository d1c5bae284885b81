// How much a model has been asked for lately, which foretells how much it will be.
#pragma once

#include <array>

#include "core/base/time.h"

namespace gpuadmit::serve {

class Demand {
 public:
  void count(core::Instant now);
  [[nodiscard]] double at(core::Instant now) const;
  // How long it takes from `now` to fall by about this share, if no request comes.
  [[nodiscard]] Duration time_to_fall(double share, core::Instant now) const;

 private:
  using Terms = std::array<double, 2>;
  [[nodiscard]] Terms terms_at(core::Instant now) const;

  Terms terms_{};
  core::Instant counted_;
};

}  // namespace gpuadmit::serve
