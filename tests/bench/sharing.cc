// What fair share costs the ledger, and whom it serves.
#include <deque>
#include <random>

#include "tests/bench/rig.h"

namespace gpuadmit::bench {
namespace {

constexpr Bytes kJob = 60 * kGiB;  // one to a GPU

// Its grants end oldest first.
class SharedHost {
 public:
  explicit SharedHost(bool fair_share) {
    core::Limits limits = rig.ledger.limits();
    limits.fair_share = fair_share;
    rig.ledger.set_limits(limits);
    rig.on_grant = [this](const core::Grant& grant) {
      if (grant.bytes == kJob) {
        running_.push_back(grant.id);
        started.push_back(grant.request.owner.uid);
      }
    };
  }

  core::Request request_of(std::uint32_t uid, Bytes bytes) {
    core::Request request = rig.request(bytes);
    request.owner.uid = uid;
    return request;
  }
  void end_oldest() {
    rig.ledger.end(running_.front(), {});
    running_.pop_front();
    rig.ledger.advance(rig.now);
    rig.sample();
  }

  Rig rig;
  std::vector<std::uint32_t> started;  // by uid

 private:
  std::deque<core::GrantId> running_;
};

}  // namespace

// Time passes before each event, so that every turn has changed.
Figures time_sharing(bool fair_share, int waiters, int rounds) {
  SharedHost host(fair_share);
  Rig& rig = host.rig;
  std::mt19937_64 random(1);
  for (std::uint32_t uid = 0; uid < kUsers; ++uid) {
    rig.ledger.shares().restore(uid, static_cast<double>(1 + random() % 100'000), rig.now);
  }
  std::map<std::string, std::vector<double>> times;
  const auto ask = [&](const std::string& what, Bytes bytes) {
    rig.now += std::chrono::seconds(1);
    core::Request request = host.request_of(static_cast<std::uint32_t>(random() % kUsers), bytes);
    std::optional<core::GrantId> id;
    times[what].push_back(microseconds_of([&] { id = rig.acquire(std::move(request), kForever); }));
    return id;
  };
  while (std::ssize(rig.ledger.queue()) < waiters) {
    ask("filling", kJob);
  }
  for (int round = 0; round < rounds; ++round) {
    rig.ledger.end(ask("at_once", kGiB).value(), {});
    rig.sample();
    if (waiters > 0) {
      ask("arrival", kJob);
      rig.now += std::chrono::seconds(1);
      times["from_queue"].push_back(microseconds_of([&] { host.end_oldest(); }));
    }
    require(std::ssize(rig.ledger.queue()) == waiters, "the queue has changed its length");
  }
  Figures figures;
  for (const auto& [what, all] : times) {
    figures[what] = percentile(all, 50);
  }
  return figures;
}

Figures play_backlog(bool fair_share) {
  constexpr int kMany = 500;
  constexpr int kFew = 5;
  SharedHost host(fair_share);
  // A third user has the GPUs, so the two begin with equally little.
  for (std::uint32_t i = 0; i < Rig::kDevices; ++i) {
    host.rig.acquire(host.request_of(0, kJob));
  }
  for (int i = 0; i < kMany + kFew; ++i) {
    host.rig.acquire(host.request_of(i < kMany ? 1 : 2, kJob), kForever);
  }
  host.started.clear();
  while (std::ranges::count(host.started, 2) < kFew) {
    host.rig.now += std::chrono::minutes(1);
    host.end_oldest();
  }
  return {{"starts", static_cast<double>(host.started.size())}};
}

}  // namespace gpuadmit::bench
