// Decisions that cross no socket: the ledger's own, and reservations inside a grant.
#include <future>

#include "client/client.h"
#include "core/base/text.h"
#include "core/device/capacity.h"
#include "core/ledger.h"
#include "tests/bench/measures.h"

namespace gpuadmit::bench {
namespace {

constexpr std::uint32_t kDevices = 8;
constexpr Bytes kVisible = 85017755648;
constexpr Bytes kSmall = 16 * kMiB;

// A ledger of eight idle H100s, which remembers its last answer.
class Rig : core::LedgerListener {
 public:
  Rig() {
    const auto classes = core::ClassCatalog::build(
        {}, {{"discrete", "",
              "[memory]\ndriver_fixed_bytes = 1048576\ndriver_budget_per_mille = 16\n"
              "unified = false\nutil_ceiling = 0.99"}});
    for (std::uint32_t ordinal = 0; ordinal < kDevices; ++ordinal) {
      const auto record = core::make_record({.ordinal = ordinal, .cuda_total_bytes = kVisible},
                                            {.max_active_attempts = core::kMaxAttempts}, *classes);
      ledger_.set_record(cat(ordinal), std::make_shared<const core::Record>(*record), {});
      ledger_.set_condition(cat(ordinal), {Health::kHealthy}, {});
    }
    sample();
  }

  void sample() {
    for (std::uint32_t ordinal = 0; ordinal < kDevices; ++ordinal) {
      ledger_.apply_sample(cat(ordinal), {ledger_.begin_sample(cat(ordinal)), kVisible}, {});
    }
  }

  // Each request comes from a process of its own.
  core::Request request(Bytes bytes) {
    ++count_;
    return {.process = core::ProcessId{count_, 1},
            .min_bytes = bytes,
            .max_bytes = bytes,
            .request_id = cat("request-", count_)};
  }
  std::optional<core::GrantId> acquire(core::Request request, Duration wait = {}) {
    granted_.reset();
    require(static_cast<bool>(ledger_.acquire(core::CallId{count_}, std::move(request), wait, {})),
            "the ledger rejected a request");
    return granted_;
  }
  void release(core::GrantId id) { ledger_.end(id, {}, {}); }
  [[nodiscard]] std::ptrdiff_t waiters() const { return std::ssize(ledger_.queue()); }

 private:
  Status store(const core::Grant& /*grant*/, bool /*is_new*/) override { return Done{}; }
  void changed(const core::Grant& /*grant*/, core::Change /*change*/) override {}
  void forgotten(core::GrantId /*ended_grant*/) override {}
  void queued(const core::Waiter& /*waiter*/) override {}
  void dequeued(const core::Waiter& /*waiter*/) override {}
  void noticed(const core::Device& /*device*/, const Use& /*use*/) override {}
  void wants_sample(const core::Device& /*device*/) override {}
  void granted(core::CallId /*call_id*/, const core::Grant& grant, bool /*only_witness*/) override {
    granted_ = grant.id;
  }
  void refused(core::CallId /*call_id*/, const core::Request& /*request*/,
               const Refusal& refusal) override {
    require(false, refusal.message);
  }

  core::Ledger ledger_{{}, 1, *this};
  std::optional<core::GrantId> granted_;
  std::uint32_t count_ = 0;
};

}  // namespace

Figures time_decisions(int grants) {
  constexpr int kDecisions = 20'000;
  constexpr int kBetweenSamples = 500;
  Rig rig;
  for (int i = 0; i < grants; ++i) {
    rig.acquire(rig.request(kSmall));
  }
  std::vector<double> times;
  for (int i = 1; i <= kDecisions; ++i) {
    core::Request request = rig.request(kSmall);
    std::optional<core::GrantId> id;
    times.push_back(microseconds_of([&] { id = rig.acquire(std::move(request)); }));
    rig.release(id.value());
    if (i % kBetweenSamples == 0) {
      rig.sample();
    }
  }
  return {{"median", percentile(times, 50)}};
}

// No waiter fits, so each release has to consider them all.
Figures time_releases(int waiters) {
  constexpr int kReleases = 200;
  Rig rig;
  std::vector<core::GrantId> small;
  for (std::uint32_t i = 0; i < kDevices; ++i) {
    rig.acquire(rig.request(70 * kGiB));
  }
  small.reserve(kReleases);
  for (int i = 0; i < kReleases; ++i) {
    small.push_back(rig.acquire(rig.request(kSmall)).value());
  }
  for (int i = 0; i < waiters; ++i) {
    rig.acquire(rig.request(10 * kGiB + static_cast<Bytes>(i) * kMiB), kForever);
  }
  std::vector<double> times;
  for (const core::GrantId id : small) {
    times.push_back(microseconds_of([&] { rig.release(id); }));
    rig.sample();
  }
  require(rig.waiters() == waiters, "a waiter left the queue");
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
