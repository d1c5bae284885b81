// gpuadmit run. This process is only the wrapper: it passes signals down and the exit status up.
// Its child, the keeper, holds the grant, so killing the wrapper never frees a running command's
// bytes.
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "client/cli/commands.h"
#include "client/cli/run/dry_run.h"
#include "client/cli/run/forwarding.h"
#include "client/cli/run/keeper.h"
#include "client/cli/signals.h"
#include "core/base/check.h"
#include "os/unix_socket.h"

namespace gpuadmit::cli {
namespace {

// A signal that reaches both wrapper and keeper is not passed on. With the wrapper's command line,
// the keeper would be matched by the same `pkill -f`, and the command would never get the signal.
void rename_to_keeper() {
  constexpr std::string_view kName = "grant-keeper";
  prctl(PR_SET_NAME, kName.data());
  if (const auto words = os::read_file("/proc/self/cmdline", 16 * kMiB);
      words && words->size() > kName.size() && words->starts_with(program_invocation_name) &&
      std::equal(words->begin(), words->end(), program_invocation_name)) {
    std::fill_n(program_invocation_name, words->size(), '\0');
    std::ranges::copy(kName, program_invocation_name);
  }
}

Result<int> be_wrapper(const sigset_t& signals, int channel, pid_t keeper) {
  forward_to_keeper(signals, channel, keeper);
  int status = 0;
  if (TEMP_FAILURE_RETRY(recv(channel, &status, sizeof(status), MSG_WAITALL)) != sizeof(status)) {
    return failure(ErrorCode::kInternal,
                   "the process that held the grant was killed. If the command ",
                   "still runs, its memory is charged as an orphan's");
  }
  if (WIFSIGNALED(status)) {
    die_by_signal(WTERMSIG(status));
  }
  return WEXITSTATUS(status);
}

}  // namespace

Result<int> run(const Arguments& arguments, Console& console) {
  if (arguments.dry_run) {
    return dry_run(arguments, console);
  }
  std::signal(SIGCHLD, SIG_DFL);
  block_signals({SIGPIPE});
  const sigset_t signals = block_forwarded_signals();
  os::occupy_closed_streams();
  // Of each pair, the wrapper keeps the first end and the keeper the second. `channel` takes
  // signals down and the exit status up, and `news` takes up what systemd is to hear.
  GPUADMIT_ASSIGN(auto channel, os::socket_pair());
  std::array<os::Fd, 2> news;
  if (!arguments.notify_socket.empty()) {
    GPUADMIT_ASSIGN(news, os::socket_pair(SOCK_SEQPACKET));
  }
  const pid_t wrapper = getpid();
  // This must come before gRPC or anything else has started a thread.
  const pid_t keeper = fork();
  if (keeper < 0) {
    return os::system_error("fork");
  }
  channel.at(keeper == 0 ? 0 : 1) = os::Fd();
  news.at(keeper == 0 ? 0 : 1) = os::Fd();
  if (keeper == 0) {
    rename_to_keeper();
    ProcessTree tree(wrapper);
    forward_to_tree(signals, channel[1].get(), tree);
    Keeper holder(arguments, console, tree, ServiceNotifier(std::move(news[1])));
    holder.keep([&](int status) { send(channel[1].get(), &status, sizeof(status), MSG_NOSIGNAL); });
    _exit(0);
  }
  const std::jthread relay =
      news[0] ? relay_to_systemd(news[0].get(), arguments.notify_socket) : std::jthread();
  return be_wrapper(signals, channel[0].release(), keeper);
}

}  // namespace gpuadmit::cli
