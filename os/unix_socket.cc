#include "os/unix_socket.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "core/check.h"

namespace gpuadmit::os {
namespace {

template <class Use>
Result<Fd> with_address(const std::string& path, Use use) {
  GPUADMIT_TRY(check_socket_path(path));
  sockaddr_un address{.sun_family = AF_UNIX};
  path.copy(address.sun_path, path.size());
  Fd fd(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!fd || !use(fd.get(), reinterpret_cast<const sockaddr*>(&address))) {
    return system_error(path);
  }
  return fd;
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
  return with_address(path, [](int fd, const sockaddr* address) {
    // Only a blocking connect waits its turn at a full backlog. The other kind fails at once.
    constexpr timeval kPatience{.tv_sec = 10};
    return setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &kPatience, sizeof(kPatience)) == 0 &&
           fcntl(fd, F_SETFL, 0) == 0 &&
           TEMP_FAILURE_RETRY(connect(fd, address, sizeof(sockaddr_un))) == 0 &&
           fcntl(fd, F_SETFL, O_NONBLOCK) == 0;
  });
}

Result<Fd> listen_on(const std::string& path) {
  return with_address(path, [](int fd, const sockaddr* address) {
    return bind(fd, address, sizeof(sockaddr_un)) == 0 && listen(fd, SOMAXCONN) == 0;
  });
}

}  // namespace gpuadmit::os
