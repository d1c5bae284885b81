// Orders and reports on the socket between `serve` and a keeper, one in each packet.
#pragma once

#include <sys/socket.h>
#include <unistd.h>

#include <optional>
#include <string>

namespace gpuadmit::serve {

template <class Message>
bool send_on(int channel, const Message& message, int flags = 0) {
  const std::string packet = message.SerializeAsString();
  return TEMP_FAILURE_RETRY(send(channel, packet.data(), packet.size(), flags | MSG_NOSIGNAL)) > 0;
}

// Waits for one. Nothing at the channel's end.
template <class Message>
std::optional<Message> receive_on(int channel) {
  const ssize_t size = TEMP_FAILURE_RETRY(recv(channel, nullptr, 0, MSG_PEEK | MSG_TRUNC));
  std::string packet(size > 0 ? static_cast<std::size_t>(size) : 0, '\0');
  Message message;
  if (size <= 0 || TEMP_FAILURE_RETRY(recv(channel, packet.data(), packet.size(), 0)) != size ||
      !message.ParseFromString(packet)) {
    return std::nullopt;
  }
  return message;
}

}  // namespace gpuadmit::serve
