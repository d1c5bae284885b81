// What only episodes with fair share have.
#include "tests/core/simulation/episode.h"

namespace gpuadmit::simulation {

// It is on for most of the time.
void Episode::switch_fair_share() {
  rig_.set_fair_share(!one_in(4));
  tally_["times that fair share was turned off"] += rig_.auditor.is_fair() ? 0U : 1U;
}

// Long enough for old turns to be wrong, or for the sums to fade.
void Episode::pass_days() { rig_.pass(some_time(one_in(2) ? 600'000 : 1'000'000'000)); }

// On an empty host, a user who has had a whole GPU for a day waits for it again. One user after
// another, each with no history, asks for it too, so that someone always has an earlier turn.
void Episode::crowd_out() {
  constexpr std::uint32_t kHeavyUser = 1;
  constexpr audit::Time kDay = 86'400'000;
  if (bounds_.waiters < 2) {
    return;
  }
  const std::size_t gpu = some_gpu();
  const Bytes all = records_[gpu].resource_profile.grantable_bytes;
  const auto join = [&](std::uint32_t user, Bytes bytes) {
    rig_.ask(
        {.user = user, .least = bytes, .most = bytes, .named = 1U << gpu, .ttl = kForever.count()},
        kForever.count());
    rig_.check();
  };
  rig_.set_fair_share(true);
  join(kHeavyUser, all);
  rig_.pass(kDay);
  rig_.check();
  const std::size_t backlog = bounds_.waiters > 2 && one_in(2) ? 2 : 1;
  for (std::size_t i = 0; i < backlog; ++i) {
    join(kHeavyUser, one_in(2) ? all : all / 2 + below(all / 2));
  }
  const auto waiting = [&](bool heavy) {
    return std::ranges::count_if(rig_.ledger().queue(), [&](const auto& one) {
      return (one.second.request.owner.uid == kHeavyUser) == heavy;
    });
  };
  // At the front, a waiter still lets others into the gaps until the grants before it have ended.
  const std::size_t most_newcomers =
      backlog * (audit::kOvertakesToFront + 3 * std::size_t{records_[gpu].max_active_attempts});
  const Bytes largest = all >> below(3);
  std::uint32_t newcomers = 0;
  while (waiting(true) > 0) {
    while (waiting(false) == 0) {
      audit::require(++newcomers <= most_newcomers, "new users starve a heavy user");
      join(100 + newcomers, 1 + below(largest));
    }
    rig_.pass(one_in(2) ? 0 : bounds_.hold);
    rig_.check();
    end_oldest();
  }
  tally_["heavy users' waiters served among ever new users"] += backlog;
  tally_["new users who asked meanwhile"] += newcomers;
}

}  // namespace gpuadmit::simulation
