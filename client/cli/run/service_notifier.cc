#include "client/cli/run/service_notifier.h"

#include <poll.h>

#include <array>
#include <atomic>
#include <thread>

#include "core/base/text.h"
#include "os/sleep.h"
#include "os/unix_socket.h"

namespace gpuadmit::cli {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kExtensionIntervalMs = 1000;
constexpr std::chrono::microseconds kExtension = std::chrono::seconds(30);

std::atomic<bool> is_stopping = false;

// systemd's socket is full while it is too busy to read.
void deliver(const std::string& notify_socket, std::string_view state,
             const std::stop_token& stop) {
  constexpr int kTries = 100;
  for (int tried = 0; tried < kTries && !os::send_datagram(notify_socket, state) &&
                      os::sleep_for(Duration(100), stop);
       ++tried) {
  }
}

void relay(int channel, const std::string& notify_socket, const std::stop_token& stop) {
  bool is_ready = false;
  for (Clock::time_point extend_until;;) {
    const bool extends = !is_ready && !is_stopping && Clock::now() < extend_until;
    if (extends) {
      deliver(notify_socket, cat("EXTEND_TIMEOUT_USEC=", kExtension.count()), stop);
    }
    if (pollfd news{channel, POLLIN}; poll(&news, 1, extends ? kExtensionIntervalMs : -1) <= 0) {
      continue;
    }
    std::array<char, 256> buffer{};
    if (recv(channel, buffer.data(), buffer.size() - 1, 0) <= 0) {
      return;
    }
    const std::string_view message = buffer.data();
    const std::size_t gap = message.find(' ');
    const Duration extend_for(parse_integer<std::int64_t>(message.substr(0, gap)).value_or(0));
    extend_until = Clock::now() + extend_for;
    // Once the unit runs, an extension would put off its RuntimeMaxSec or its stop.
    is_ready = is_ready || extend_for == Duration::zero();
    deliver(notify_socket, message.substr(gap + 1), stop);
  }
}

}  // namespace

void ServiceNotifier::send(Duration extend_for, const std::string& state) const {
  if (channel_) {
    const std::string message = cat(extend_for.count(), " ", state);
    ::send(channel_.get(), message.data(), message.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
  }
}

void stop_extending_timeout() { is_stopping = true; }

std::jthread relay_to_systemd(int channel, const std::string& notify_socket) {
  return std::jthread([=](const std::stop_token& stop) {
    const std::stop_callback wake(stop, [=] { shutdown(channel, SHUT_RD); });
    relay(channel, notify_socket, stop);
  });
}

}  // namespace gpuadmit::cli
