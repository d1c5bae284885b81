#include "daemon/service/socket.h"

#include <sys/stat.h>
#include <unistd.h>

#include "core/base/check.h"
#include "daemon/service/systemd.h"
#include "os/unix_socket.h"

namespace gpuadmit::daemon {
namespace {

Error taken(const std::string& path) {
  return failure(ErrorCode::kFailedPrecondition,
                 "another gpuadmitd, or its socket unit, listens on ", printable(path));
}

Status clear_stale_socket(const std::string& path) {
  struct stat about {};
  if (lstat(path.c_str(), &about) != 0) {
    return Done{};
  }
  if (!S_ISSOCK(about.st_mode)) {
    return invalid("--socket: ", printable(path), " exists and is not a socket");
  }
  if (!os::is_stale_socket(path)) {
    return taken(path);
  }
  return unlink(path.c_str()) == 0 ? Status(Done{}) : os::system_error(path);
}

}  // namespace

Result<ServiceSocket> ServiceSocket::open(const std::string& path) {
  GPUADMIT_ASSIGN(auto activated, take_activated_socket());
  if (activated) {
    return ServiceSocket(activated->path, std::move(activated->fd), os::Fd());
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
               : prefixed("cannot make the socket (see --socket, or without root --user)",
                          lock.error());
  }
  GPUADMIT_TRY(clear_stale_socket(path));
  GPUADMIT_ASSIGN(os::Fd socket, os::listen_on(path));
  // Anyone may connect. What they may then do follows from their credentials.
  if (chmod(path.c_str(), 0666) != 0) {
    return os::system_error(path);
  }
  return ServiceSocket(path, std::move(socket), *std::move(lock));
}

ServiceSocket::~ServiceSocket() {
  if (lock_) {
    unlink(path_.c_str());
  }
}

}  // namespace gpuadmit::daemon
