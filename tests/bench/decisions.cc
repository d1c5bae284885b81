// Decisions that cross no socket: the ledger's own, and reservations inside a grant.
#include <future>
#include <random>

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

Figures time_choice(int grants) {
  constexpr int kChoices = 200;
  Rig rig(kMiB, core::kMaxAttempts);
  const Bytes whole = rig.ledger.devices()[0]->record->resource_profile.grantable_bytes;
  const Bytes on_each = (static_cast<Bytes>(grants) + Rig::kDevices - 1) / Rig::kDevices;
  std::mt19937_64 random(1);
  for (int i = 0; i < grants; ++i) {
    core::Request request = rig.request(whole / on_each - 2 * kMiB);
    request.preemptible = true;
    request.priority = -1 - static_cast<std::int32_t>(random() % 10);
    require(rig.acquire(std::move(request)).has_value(), "a grant was not made");
  }
  std::vector<double> times;
  for (int i = 0; i < kChoices; ++i) {
    core::Request request = rig.request(whole / 2);
    const core::CallId call{request.process.value().pid};
    times.push_back(microseconds_of([&] { rig.acquire(std::move(request), kForever); }));
    require(std::exchange(rig.recalled, {}).size() >= on_each / 3, "too few grants were recalled");
    rig.ledger.cancel(call);
    rig.ledger.advance(rig.now);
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
