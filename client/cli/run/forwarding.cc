#include "client/cli/run/forwarding.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <condition_variable>
#include <memory>
#include <thread>

#include "client/cli/signals.h"

namespace gpuadmit::cli {
namespace {

enum Receiver : std::uint8_t { kWrapper, kKeeper };

// Pairs the two copies of a signal that was sent to everyone.
class Meeting {
 public:
  // Whether the other receiver got the signal too. Then only one of the two calls says so, and the
  // other gives nothing.
  std::optional<bool> reached_both(Receiver receiver, int number) {
    // The wrapper's copy takes the longer way, and few signals are for the keeper alone.
    const Duration patience(receiver == kKeeper ? 1000 : 100);
    int& own = waiting_.at(receiver);
    int& other = waiting_.at(receiver == kKeeper ? kWrapper : kKeeper);
    std::unique_lock lock(mutex_);
    if (other == number) {
      other = 0;
      met_.notify_all();
      return std::nullopt;
    }
    own = number;
    met_.wait_for(lock, patience, [&] { return own == 0; });
    return std::exchange(own, 0) == 0;
  }

 private:
  std::mutex mutex_;
  std::condition_variable met_;
  std::array<int, 2> waiting_{};
};

// A terminal signals its whole foreground group.
bool is_from_terminal(const siginfo_t& about) { return about.si_code == SI_KERNEL; }

bool is_deadly(int number) {
  struct sigaction now {};
  return number != SIGWINCH && sigaction(number, nullptr, &now) == 0 && now.sa_handler != SIG_IGN;
}

}  // namespace

// Those that we were told to ignore too, since the command may set a handler all the same.
sigset_t block_forwarded_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number :
       {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGABRT, SIGWINCH}) {
    sigaddset(&signals, number);
  }
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

void forward_to_keeper(const sigset_t& signals, int channel) {
  handle_signals(signals, [channel](const siginfo_t& about) {
    // Of a hang-up, a terminal tells only the session's leader.
    if (!is_from_terminal(about) || (about.si_signo == SIGHUP && getsid(0) == getpid())) {
      const auto number = static_cast<unsigned char>(about.si_signo);
      send(channel, &number, 1, MSG_NOSIGNAL);
    }
  });
}

void forward_to_family(const sigset_t& signals, int channel, Family& family) {
  const auto pass_on = [&family, meeting = std::make_shared<Meeting>()](
                           Receiver receiver, int number, bool from_terminal) {
    if (is_deadly(number)) {
      family.call_off(number);
    }
    if (const auto reached_group = from_terminal ? true : meeting->reached_both(receiver, number)) {
      family.signal(number, *reached_group);
    }
  };
  handle_signals(signals, [pass_on](const siginfo_t& about) {
    pass_on(kKeeper, about.si_signo, is_from_terminal(about));
  });
  std::thread([pass_on, channel, &family] {
    for (unsigned char number = 0; TEMP_FAILURE_RETRY(recv(channel, &number, 1, 0)) == 1;) {
      pass_on(kWrapper, number, false);
    }
    family.call_off(SIGKILL);
  }).detach();
}

}  // namespace gpuadmit::cli
