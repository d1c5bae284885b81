#include "client/cli/run/forwarding.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <condition_variable>
#include <memory>
#include <thread>

#include "client/cli/run/service_notifier.h"
#include "client/cli/signals.h"

namespace gpuadmit::cli {
namespace {

enum Receiver : std::uint8_t { kWrapper, kKeeper };

// Pairs the two copies of a signal that was sent to everyone.
class SignalPairing {
 public:
  // Whether the other receiver got the signal too. Of such a pair of calls, the later one returns
  // nothing, so that the signal is handled once.
  std::optional<bool> reached_both(Receiver receiver, int number) {
    // The keeper waits longer, since the wrapper's copy has to come through the channel.
    const Duration limit(receiver == kKeeper ? 1000 : 100);
    int& own = waiting_.at(receiver);
    int& other = waiting_.at(receiver == kKeeper ? kWrapper : kKeeper);
    std::unique_lock lock(mutex_);
    if (other == number) {
      other = 0;
      paired_.notify_all();
      return std::nullopt;
    }
    own = number;
    paired_.wait_for(lock, limit, [&] { return own == 0; });
    return std::exchange(own, 0) == 0;
  }

 private:
  std::mutex mutex_;
  std::condition_variable paired_;
  std::array<int, 2> waiting_{};
};

// A terminal signals its whole foreground group.
bool is_from_terminal(const siginfo_t& about) { return about.si_code == SI_KERNEL; }

bool is_deadly(int number) {
  struct sigaction now {};
  return number != SIGWINCH && sigaction(number, nullptr, &now) == 0 && now.sa_handler != SIG_IGN;
}

}  // namespace

// Signals that we inherited as ignored are passed on too, since the command may set a handler.
sigset_t block_forwarded_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number :
       {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGABRT, SIGWINCH, SIGCONT}) {
    sigaddset(&signals, number);
  }
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

void forward_to_keeper(const sigset_t& signals, int channel, pid_t keeper) {
  handle_signals(signals, [channel, keeper](const siginfo_t& about) {
    if (about.si_signo == SIGCONT && about.si_pid == keeper) {
      return;  // the keeper sends this when the command has been continued already
    }
    if (about.si_signo == SIGTERM || about.si_signo == SIGINT || about.si_signo == SIGQUIT) {
      stop_extending_timeout();
    }
    // A terminal sends its hang-up only to the session's leader, so the command has not got that.
    if (!is_from_terminal(about) || (about.si_signo == SIGHUP && getsid(0) == getpid())) {
      const auto number = static_cast<unsigned char>(about.si_signo);
      send(channel, &number, 1, MSG_NOSIGNAL);
    }
  });
}

void forward_to_tree(const sigset_t& signals, int channel, ProcessTree& tree) {
  const auto pass_on = [&tree, pairing = std::make_shared<SignalPairing>()](
                           Receiver receiver, int number, bool from_terminal) {
    if (number == SIGCONT) {
      tree.resume();
      return;
    }
    if (is_deadly(number)) {
      tree.cancel_start(number);
    }
    if (const auto reached_group = from_terminal ? true : pairing->reached_both(receiver, number)) {
      tree.signal(number, *reached_group);
    }
  };
  handle_signals(signals, [pass_on](const siginfo_t& about) {
    pass_on(kKeeper, about.si_signo, is_from_terminal(about));
  });
  std::thread([pass_on, channel, &tree] {
    for (unsigned char number = 0; TEMP_FAILURE_RETRY(recv(channel, &number, 1, 0)) == 1;) {
      pass_on(kWrapper, number, false);
    }
    tree.cancel_start(SIGKILL);
  }).detach();
}

}  // namespace gpuadmit::cli
