// The listening socket: systemd's, or one of the daemon's own that no other daemon has.
#pragma once

#include <optional>
#include <string>

#include "os/files.h"

namespace gpuadmit::daemon {

class ServiceSocket {
 public:
  // `path` is used unless systemd has passed a socket.
  static Result<ServiceSocket> open(const std::string& path);
  ServiceSocket(ServiceSocket&&) = default;
  // Removes the socket file, if it is the daemon's own.
  ~ServiceSocket();

  [[nodiscard]] const std::string& path() const { return path_; }
  os::Fd take_fd() { return std::move(socket_); }

 private:
  ServiceSocket(std::string path, os::Fd socket, os::Fd lock)
      : path_(std::move(path)), socket_(std::move(socket)), lock_(std::move(lock)) {}

  std::string path_;
  os::Fd socket_;
  os::Fd lock_;
};

}  // namespace gpuadmit::daemon
