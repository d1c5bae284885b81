// Messages on the socket between the daemon and a probe child: each is its length, then itself.
#pragma once

#include <sys/socket.h>

#include <array>
#include <cstring>
#include <string>

#include "daemon/probe/probe.pb.h"
#include "os/files.h"

namespace gpuadmit::probe {

// The child's end of the socket.
inline constexpr int kChildFd = 3;

inline bool send_message(int fd, const google::protobuf::MessageLite& message) {
  const auto length = static_cast<std::uint32_t>(message.ByteSizeLong());
  std::string frame(reinterpret_cast<const char*>(&length), sizeof(length));
  message.AppendToString(&frame);
  return os::write_all(fd, frame).ok();
}

class Inbox {
 public:
  // Reads once. Returns false when the other end has gone.
  bool fill(int fd) {
    std::array<char, 16384> block;
    const ssize_t count = recv(fd, block.data(), block.size(), 0);
    buffer_.append(block.data(), static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
    return count > 0 || (count < 0 && (errno == EAGAIN || errno == EINTR));
  }

  bool take(google::protobuf::MessageLite& message) {
    std::uint32_t length = 0;
    if (buffer_.size() >= sizeof(length)) {
      std::memcpy(&length, buffer_.data(), sizeof(length));
    }
    if (buffer_.size() < sizeof(length) + length) {
      return false;
    }
    const bool parsed =
        message.ParseFromArray(buffer_.data() + sizeof(length), static_cast<int>(length));
    buffer_.erase(0, sizeof(length) + length);
    return parsed;
  }

 private:
  std::string buffer_;
};

}  // namespace gpuadmit::probe
