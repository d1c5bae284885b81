#include "client/serve/policy/demand.h"

#include <cmath>
#include <numbers>

namespace gpuadmit::serve {
namespace {

using Seconds = std::chrono::duration<double>;

// Requests come in bursts, so those of the last minutes count again, and for more.
// docs/performance.md has what this gains on a trace.
constexpr std::array<Seconds, 2> kHalfLives = {std::chrono::hours(24), std::chrono::minutes(5)};
constexpr std::array<double, 2> kWeights = {1, 10};

}  // namespace

Demand::Terms Demand::terms_at(core::Instant now) const {
  const Seconds age = now - counted_;
  return {terms_[0] * std::exp2(-age / kHalfLives[0]), terms_[1] * std::exp2(-age / kHalfLives[1])};
}

void Demand::count(core::Instant now) {
  const Terms terms = terms_at(now);
  terms_ = {terms[0] + kWeights[0], terms[1] + kWeights[1]};
  counted_ = now;
}

double Demand::at(core::Instant now) const {
  const Terms terms = terms_at(now);
  return terms[0] + terms[1];
}

Duration Demand::time_to_fall(double share, core::Instant now) const {
  const Terms terms = terms_at(now);
  const double slope =
      std::numbers::ln2 * (terms[0] / kHalfLives[0].count() + terms[1] / kHalfLives[1].count());
  return slope > 0 ? std::chrono::ceil<Duration>(Seconds(share * (terms[0] + terms[1]) / slope))
                   : kForever;
}

}  // namespace gpuadmit::serve
