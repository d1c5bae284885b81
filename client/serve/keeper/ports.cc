#include "client/serve/keeper/ports.h"

#include <arpa/inet.h>

#include <random>

#include "core/base/text.h"
#include "os/files.h"

namespace gpuadmit::serve {
namespace {

// `call` is bind or connect.
bool succeeds(decltype(&::connect) call, const char* address, std::uint32_t port) {
  sockaddr_in place{.sin_family = AF_INET, .sin_port = htons(static_cast<std::uint16_t>(port))};
  inet_pton(AF_INET, address, &place.sin_addr);
  const os::Fd probe(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const timeval timeout{.tv_sec = 1};  // a firewall may drop the probe
  setsockopt(probe.get(), SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout));
  return call(probe.get(), reinterpret_cast<const sockaddr*>(&place), sizeof(place)) == 0;
}

}  // namespace

Result<std::uint16_t> choose_port() {
  constexpr std::uint16_t kFirst = 20000;
  constexpr std::uint16_t kLast = 29999;
  // In turn, since an engine that is still starting has not bound its port.
  static std::uint32_t next = std::random_device()() % kFirst;
  for (int tries = 0; tries < 100; ++tries) {
    const auto port = static_cast<std::uint16_t>(kFirst + next++ % (kLast - kFirst + 1));
    if (succeeds(::bind, "127.0.0.1", port)) {
      return port;
    }
  }
  return os::system_error(cat("no port from ", kFirst, " to ", kLast, " could be had"));
}

bool is_listened_on(const char* address, std::uint32_t port) {
  return succeeds(::connect, address, port);
}

}  // namespace gpuadmit::serve
