// What long queues of several shapes cost the ledger.
#include <random>

#include "tests/bench/rig.h"

namespace gpuadmit::bench {
namespace {

// Every GPU has 40 GiB held.
core::Request next_waiter(Rig& rig, const std::string& shape, int waiters,
                          std::mt19937_64& random) {
  const auto index = static_cast<std::uint32_t>(rig.ledger.queue().size());
  const auto half = static_cast<std::uint32_t>(waiters / 2);
  if (shape == "plain") {
    return rig.request(40 * kGiB + index * kMiB);
  }
  if (shape == "recalling") {
    return rig.request(20 * kGiB + index * kMiB);
  }
  if (shape == "blocked") {
    // The first half waits for GPU 0, but for its last eight, which each want nearly all of a GPU.
    // The second half would fit, but may not pass those.
    const bool is_large = index + Rig::kDevices >= half;
    core::Request request = rig.request((index >= half ? 8 : is_large ? 74 : 40) * kGiB);
    if (index < half) {
      request.devices = {Rig::device(is_large ? index % Rig::kDevices : 0)};
    }
    return request;
  }
  require(shape == "random", "there is no shape " + shape);
  core::Request request = rig.request(kGiB + random() % (73 * kGiB));
  request.priority = static_cast<std::int32_t>(random() % 3) - 1;
  const std::uint64_t named = random() % 2 == 0 ? 0 : random() % (1U << Rig::kDevices);
  for (std::uint32_t ordinal = 0; ordinal < Rig::kDevices; ++ordinal) {
    if ((named >> ordinal & 1U) != 0) {
      request.devices.push_back(Rig::device(ordinal));
    }
  }
  const std::size_t most = named == 0 ? Rig::kDevices : request.devices.size();
  request.gpu_count = random() % 4 == 0 ? static_cast<std::uint32_t>(1 + random() % most) : 1;
  return request;
}

}  // namespace

Figures time_queue(const std::string& shape, int waiters) {
  constexpr int kEvents = 30;
  Rig rig;
  std::vector<core::GrantId> held(Rig::kDevices);
  std::ranges::generate(held, [&] { return rig.acquire(rig.request(40 * kGiB)).value(); });
  // The first waiter on each GPU recalls some of these, and the rest would not be enough for
  // another.
  for (std::uint32_t i = 0; shape == "recalling" && i < 10 * Rig::kDevices; ++i) {
    core::Request request = rig.request(2 * kGiB);
    request.priority = -1;
    request.preemptible = true;
    rig.acquire(std::move(request));
  }
  std::mt19937_64 random(1);
  Figures figures;
  while (std::ssize(rig.ledger.queue()) < waiters) {
    core::Request request = next_waiter(rig, shape, waiters, random);
    figures["arrival"] += microseconds_of([&] { rig.acquire(std::move(request), kForever); });
  }

  // A shrink and the sample after it each make the ledger look at every waiter.
  std::vector<double> times;
  for (Bytes less = 1; less <= kEvents; ++less) {
    times.push_back(microseconds_of([&] {
      std::ignore = rig.ledger.resize({}, held[less % held.size()], 40 * kGiB - less, {}, rig.now);
      rig.ledger.advance(rig.now);
      rig.sample();
    }));
  }
  figures["event"] = percentile(times, 50);
  require(std::ssize(rig.ledger.queue()) == waiters, "a waiter left the queue");

  std::vector<core::CallId> calls;
  for (const auto& [rank, waiter] : rig.ledger.queue()) {
    calls.push_back(waiter.calls.front().id);
  }
  figures["leaving"] = microseconds_of([&] {
    for (const core::CallId call : calls) {
      rig.ledger.cancel(call);
    }
    rig.ledger.advance(rig.now);
  });
  require(rig.ledger.queue().empty(), "a waiter stayed in the queue");
  return figures;
}

}  // namespace gpuadmit::bench
