// Decisions that cross no socket: the ledger's own, and reservations inside a grant.
#include <future>

#include "client/client.h"
#include "core/base/text.h"
#include "tests/bench/rig.h"

namespace gpuadmit::bench {

Figures time_decisions(int grants) {
  constexpr Bytes kSmall = 16 * kMiB;
  constexpr int kDecisions = 20'000;
  constexpr int kBetweenSamples = 500;
  Rig rig(kMiB, core::kMaxAttempts);
  for (int i = 0; i < grants; ++i) {
    rig.acquire(rig.request(kSmall));
  }
  std::vector<double> times;
  for (int i = 1; i <= kDecisions; ++i) {
    core::Request request = rig.request(kSmall);
    std::optional<core::GrantId> id;
    times.push_back(microseconds_of([&] { id = rig.acquire(std::move(request)); }));
    rig.ledger.end(id.value(), {});
    if (i % kBetweenSamples == 0) {
      rig.sample();
    }
  }
  return {{"median", percentile(times, 50)}};
}

Figures time_reservations(const std::string& socket, int threads) {
  constexpr int kPairs = 2'000'000;
  const auto grant = Client(socket).acquire({.bytes = kGiB});
  require(static_cast<bool>(grant), "the daemon gave no grant");
  const auto reserve = [&] {
    return microseconds_of([&] {
      for (int pair = 0; pair < kPairs; ++pair) {
        if (!grant->try_reserve(kMiB)) {
          require(false, "a reservation failed");
        }
      }
    });
  };
  std::vector<std::future<double>> running(static_cast<std::size_t>(threads));
  std::ranges::generate(running, [&] { return std::async(std::launch::async, reserve); });
  double slowest = 0;
  for (std::future<double>& thread : running) {
    slowest = std::max(slowest, thread.get());
  }
  return {{"pair", slowest / kPairs}};
}

}  // namespace gpuadmit::bench
