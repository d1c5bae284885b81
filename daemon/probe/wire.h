// Messages on the socket between the daemon and a probe child: each is its length, then itself.
#pragma once

#include <sys/socket.h>

#include <array>
#include <cstring>
#include <span>
#include <string>

#include "daemon/probe/probe.pb.h"
#include "os/files.h"

namespace gpuadmit::probe {

// The child's end of the socket.
inline constexpr int kChildFd = 3;

// The messages go in one write, so that the reader wakes once.
template <class Message>
bool send_messages(int fd, std::span<const Message> messages) {
  std::string frames;
  for (const Message& message : messages) {
    const auto length = static_cast<std::uint32_t>(message.ByteSizeLong());
    frames.append(reinterpret_cast<const char*>(&length), sizeof(length));
    message.AppendToString(&frames);
  }
  return os::write_all(fd, frames).ok();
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
