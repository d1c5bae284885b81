// gpuadmit run. This process is only the wrapper: it passes signals down and the exit status up.
// Its child, the keeper, holds the grant, so killing the wrapper never frees a running command's
// bytes.
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <thread>

#include "client/cli/commands.h"
#include "client/cli/signals.h"
#include "client/run/keeper.h"
#include "core/check.h"

namespace gpuadmit::cli {
namespace {

// A terminal signals the whole process group, and so the command, by itself.
bool is_from_terminal(const siginfo_t& about) { return about.si_code == SI_KERNEL; }

[[noreturn]] void be_keeper(const Arguments& arguments, const Engine* engine, Console& console,
                            const sigset_t& signals, int wrapper) {
  prctl(PR_SET_NAME, "gpuadmit-keeper");
  Family family;
  handle_signals(signals, [&](const siginfo_t& about) {
    family.signal(about.si_signo, is_from_terminal(about));
  });
  std::thread([&] {
    char never = 0;
    TEMP_FAILURE_RETRY(recv(wrapper, &never, 1, 0));
    family.call_off(SIGKILL);
  }).detach();
  Keeper keeper(arguments, engine, console, family);
  keeper.keep([&](int status) { send(wrapper, &status, sizeof(status), MSG_NOSIGNAL); });
  _exit(0);
}

Result<int> be_wrapper(pid_t keeper, const sigset_t& signals, int channel) {
  handle_signals(signals, [keeper](const siginfo_t& about) {
    // But for a hang-up, which only the session's leader is told of.
    if (!is_from_terminal(about) || (about.si_signo == SIGHUP && getsid(0) == getpid())) {
      kill(keeper, about.si_signo);
    }
  });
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
  GPUADMIT_ASSIGN(const Engine* const engine, examine(arguments));
  if (arguments.dry_run) {
    Family unused;
    return Keeper(arguments, engine, console, unused).dry_run();
  }
  const std::string& program = arguments.words.front();
  if (const Status found = os::check_runnable(program);
      !found && program.find('{') == std::string::npos) {
    console.fail(exit_status_of_spawn(found.error()), found.error().message);
    return exit_status_of_spawn(found.error());
  }

  std::signal(SIGCHLD, SIG_DFL);
  block_signals({SIGPIPE});
  const sigset_t signals = block_signals(
      {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGABRT, SIGWINCH});
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return os::system_error("socketpair");
  }
  // Before gRPC or anything else has started a thread.
  const pid_t keeper = fork();
  if (keeper < 0) {
    return os::system_error("fork");
  }
  close(ends.at(keeper == 0 ? 0 : 1));
  if (keeper == 0) {
    be_keeper(arguments, engine, console, signals, ends[1]);
  }
  return be_wrapper(keeper, signals, ends[0]);
}

}  // namespace gpuadmit::cli
