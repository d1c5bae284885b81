#include "client/cli/signals.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <thread>

namespace gpuadmit::cli {

sigset_t block_signals(std::initializer_list<int> numbers) {
  sigset_t blocked;
  sigemptyset(&blocked);
  for (const int number : numbers) {
    if (struct sigaction now{};
        sigaction(number, nullptr, &now) == 0 && now.sa_handler != SIG_IGN) {
      sigaddset(&blocked, number);
    }
  }
  pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
  return blocked;
}

void handle_signals(const sigset_t& blocked, std::function<void(const siginfo_t&)> handler) {
  std::thread([blocked, handler = std::move(handler)] {
    while (true) {
      if (siginfo_t about{}; sigwaitinfo(&blocked, &about) > 0) {
        handler(about);
      }
    }
  }).detach();
}

void die_by_signal(int number) {
  prctl(PR_SET_DUMPABLE, 0);
  std::signal(number, SIG_DFL);
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, number);
  pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
  raise(number);
  _exit(128 + number);  // the first process of a container cannot be killed from inside
}

}  // namespace gpuadmit::cli
