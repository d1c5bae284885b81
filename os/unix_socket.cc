#include "os/unix_socket.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "core/base/check.h"

namespace gpuadmit::os {
namespace {

template <class Use>
Result<Fd> with_address(const std::string& path, int type, Use use) {
  GPUADMIT_TRY(check_socket_path(path));
  sockaddr_un address{.sun_family = AF_UNIX};
  path.copy(address.sun_path, path.size());
  Fd fd(socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!fd || !use(fd.get(), reinterpret_cast<const sockaddr*>(&address))) {
    return system_error(path);
  }
  return fd;
}

// An abstract name is all of the address's bytes, so the length must be exact.
template <class Use>
Result<Fd> with_exact_address(std::string path, int type, Use use) {
  const auto length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + path.size());
  if (path.starts_with('@')) {
    path.front() = '\0';
  }
  return with_address(path, type,
                      [&](int fd, const sockaddr* address) { return use(fd, address, length); });
}

}  // namespace

Status check_socket_path(const std::string& path) {
  constexpr std::size_t kLongest = sizeof(sockaddr_un::sun_path) - 1;
  if (path.empty() || path.size() > kLongest) {
    return invalid("the socket path ", quote(path), " has ", path.size(),
                   " bytes, and must have 1 to ", kLongest);
  }
  return Done{};
}

Result<Fd> connect_to(const std::string& path) {
  return with_address(path, SOCK_STREAM, [](int fd, const sockaddr* address) {
    // Only a blocking connect waits its turn at a full backlog. The other kind fails at once.
    constexpr timeval kConnectTimeout{.tv_sec = 10};
    return setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &kConnectTimeout, sizeof(kConnectTimeout)) ==
               0 &&
           fcntl(fd, F_SETFL, 0) == 0 &&
           TEMP_FAILURE_RETRY(connect(fd, address, sizeof(sockaddr_un))) == 0 &&
           fcntl(fd, F_SETFL, O_NONBLOCK) == 0;
  });
}

Result<Fd> listen_on(const std::string& path) {
  return with_address(path, SOCK_STREAM, [](int fd, const sockaddr* address) {
    return bind(fd, address, sizeof(sockaddr_un)) == 0 && listen(fd, SOMAXCONN) == 0;
  });
}

Result<Fd> listen_on_abstract(const std::string& name) {
  return with_exact_address("@" + name, SOCK_STREAM,
                            [](int fd, const sockaddr* address, socklen_t length) {
                              return bind(fd, address, length) == 0 && listen(fd, SOMAXCONN) == 0;
                            });
}

Status send_datagram(const std::string& path, std::string_view data) {
  GPUADMIT_TRY(
      with_exact_address(path, SOCK_DGRAM, [&](int fd, const sockaddr* address, socklen_t length) {
        return sendto(fd, data.data(), data.size(), MSG_NOSIGNAL, address, length) >= 0;
      }));
  return Done{};
}

// A datagram socket gets EPROTOTYPE from a live listener. A real connection would fail on a full
// backlog too, and would make systemd start the service.
bool is_stale_socket(const std::string& path) {
  const auto is_refused = [](int fd, const sockaddr* address) {
    return connect(fd, address, sizeof(sockaddr_un)) != 0 && errno == ECONNREFUSED;
  };
  return with_address(path, SOCK_DGRAM, is_refused).ok();
}

Result<std::array<Fd, 2>> socket_pair(int type) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, type | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return system_error("socketpair");
  }
  return std::array{Fd(ends[0]), Fd(ends[1])};
}

Result<ucred> peer_of(int socket) {
  ucred peer{};
  socklen_t length = sizeof(peer);
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0) {
    return system_error("SO_PEERCRED");
  }
  return peer;
}

}  // namespace gpuadmit::os
