#include <unistd.h>

#include "daemon/process/holder_lookup.h"
#include "daemon/process/users.h"
#include "os/unix_socket.h"
#include "tests/daemon/support.h"

namespace gpuadmit::daemon {
namespace {

Caller this_process() {
  const auto ends = must(os::socket_pair());
  return must(identify_peer(ends[0].get(), std::nullopt));
}

Result<NamedHolder> look_up_pid(std::uint32_t pid) {
  TestLoop loop;
  HolderLookup lookup(loop);
  std::optional<Result<NamedHolder>> result;
  lookup.find(this_process(), pid, "",
              [&](Result<NamedHolder>& found) { result = std::move(found); });
  loop.run_until([&] { return result.has_value(); });
  return std::move(result).value();
}

}  // namespace

TEST(Processes, ACallerComesWithItsAncestors) {
  const Process process = this_process().process.value();
  EXPECT_EQ(process.id.pid, static_cast<std::uint32_t>(getpid()));
  EXPECT_EQ(process.ancestors.at(0).pid, static_cast<std::uint32_t>(getppid()));
}

TEST(Processes, ANamedHolderComesWithItsOwnerAncestorsAndPidfd) {
  const NamedHolder named = must(look_up_pid(static_cast<std::uint32_t>(getpid())));
  EXPECT_EQ(named.owner.uid, getuid());
  EXPECT_EQ(named.owner.user, user_name(getuid()));
  EXPECT_EQ(named.process.value().ancestors.at(0).pid, static_cast<std::uint32_t>(getppid()));
  EXPECT_TRUE(named.pidfd);
}

TEST(Processes, ACancelledLookupIsNeverReported) {
  TestLoop loop;
  HolderLookup lookup(loop);
  std::vector<int> reported;
  lookup.find(this_process(), 1, "", [&](auto&) { reported.push_back(1); })();
  lookup.find(this_process(), 1, "", [&](auto&) { reported.push_back(2); });
  loop.run_until([&] { return !reported.empty(); });
  EXPECT_EQ(reported, std::vector{2});
}

TEST(Processes, APidThatNobodyHasIsBadInput) {
  EXPECT_EQ(look_up_pid(1U << 30U).error().code, ErrorCode::kInvalidArgument);
}

}  // namespace gpuadmit::daemon
