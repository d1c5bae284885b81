#include "daemon/service/systemd.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <systemd/sd-daemon.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "core/base/check.h"

namespace gpuadmit::daemon {
namespace {

// sd_notify blocks while systemd is too busy to read, so a thread of its own makes the calls.
class Notifier {
 public:
  Notifier() {
    std::thread([this] { serve(); }).detach();
  }

  void send(const std::string& state) {
    constexpr std::size_t kMostQueued = 64;
    const std::scoped_lock lock(mutex_);
    if (queue_.size() < kMostQueued) {
      queue_.push_back(state);
      queued_.notify_one();
    }
  }

 private:
  [[noreturn]] void serve() {
    while (true) {
      std::unique_lock lock(mutex_);
      queued_.wait(lock, [&] { return !queue_.empty(); });
      const std::string state = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      sd_notify(0, state.c_str());
    }
  }

  std::mutex mutex_;
  std::condition_variable queued_;
  std::deque<std::string> queue_;
};

}  // namespace

Result<std::optional<ActivatedSocket>> take_activated_socket() {
  const int count = sd_listen_fds(1);
  if (count <= 0) {
    return std::optional<ActivatedSocket>();
  }
  os::Fd fd(SD_LISTEN_FDS_START);
  sockaddr_un address{};
  socklen_t length = sizeof(address) - 1;
  if (count != 1 || sd_is_socket_unix(fd.get(), SOCK_STREAM, 1, nullptr, 0) <= 0 ||
      getsockname(fd.get(), reinterpret_cast<sockaddr*>(&address), &length) != 0) {
    return invalid("socket activation must pass one listening Unix stream socket, because only ",
                   "that tells who calls");
  }
  fcntl(fd.get(), F_SETFL, O_NONBLOCK);
  return std::optional(ActivatedSocket{std::move(fd), address.sun_path});
}

void notify_systemd(const std::string& state) {
  static Notifier* const notifier =
      os::environment_variable("NOTIFY_SOCKET").empty() ? nullptr : new Notifier;
  if (notifier != nullptr) {
    notifier->send(state);
  }
}

std::optional<Duration> watchdog_period() {
  std::uint64_t microseconds = 0;
  if (sd_watchdog_enabled(0, &microseconds) <= 0) {
    return std::nullopt;
  }
  return std::max(Duration(1), Duration(microseconds / 3000));
}

}  // namespace gpuadmit::daemon
