#include "daemon/rpc/listener.h"

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "core/check.h"
#include "daemon/service/systemd.h"
#include "os/unix_socket.h"

namespace gpuadmit::daemon {
namespace {

Error taken(const std::string& path) {
  return failure(ErrorCode::kFailedPrecondition,
                 "another gpuadmitd, or its socket unit, listens on ", printable(path));
}

// A datagram socket gets EPROTOTYPE from a live listener. A real connection would fail on a full
// backlog too, and would make systemd start the service.
bool is_stale(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  const os::Fd probe(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  return connect(probe.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0 &&
         errno == ECONNREFUSED;
}

Status clear_stale_socket(const std::string& path) {
  struct stat about {};
  if (lstat(path.c_str(), &about) != 0) {
    return Done{};
  }
  if (!S_ISSOCK(about.st_mode)) {
    return invalid("--socket: ", printable(path), " exists and is not a socket");
  }
  if (!is_stale(path)) {
    return taken(path);
  }
  return unlink(path.c_str()) == 0 ? Status(Done{}) : os::system_error(path);
}

}  // namespace

Result<Listener> Listener::open(const std::string& path) {
  GPUADMIT_ASSIGN(auto activated, take_activated_socket());
  if (activated) {
    return Listener(activated->path, std::move(activated->fd), os::Fd());
  }
  GPUADMIT_TRY(os::check_socket_path(path));
  // A strict umask would make a folder in which nobody else can reach the socket.
  const mode_t own_umask = umask(S_IWGRP | S_IWOTH);
  const Status made = os::make_directories(os::parent_of(path));
  umask(own_umask);
  auto lock = made ? os::lock_file(path + ".lock") : made.error();
  if (!lock) {
    return lock.error().code == ErrorCode::kFailedPrecondition
               ? taken(path)
               : prefixed("cannot make the socket (see --socket)", lock.error());
  }
  GPUADMIT_TRY(clear_stale_socket(path));
  GPUADMIT_ASSIGN(os::Fd socket, os::listen_on(path));
  // Anyone may connect. What they may then do follows from their credentials.
  if (chmod(path.c_str(), 0666) != 0) {
    return os::system_error(path);
  }
  return Listener(path, std::move(socket), *std::move(lock));
}

Listener::~Listener() {
  if (lock_) {
    unlink(path_.c_str());
  }
}

}  // namespace gpuadmit::daemon
