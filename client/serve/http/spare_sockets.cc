#include "client/serve/http/spare_sockets.h"

namespace gpuadmit::serve {

std::shared_ptr<BufferedSocket> SpareSockets::take(std::uint16_t port) {
  for (std::vector<Spare>& spares = spares_[port]; !spares.empty();) {
    std::shared_ptr<BufferedSocket> socket = std::move(spares.back().socket);
    spares.pop_back();
    if (socket->is_open()) {
      return socket;
    }
  }
  return nullptr;
}

void SpareSockets::put(std::uint16_t port, std::shared_ptr<BufferedSocket> socket) {
  socket->set_listener(nullptr);
  spares_[port].push_back({std::move(socket)});
}

bool SpareSockets::sweep() {
  for (auto& [port, spares] : spares_) {
    for (Spare& spare : spares) {
      if (std::exchange(spare.is_old, true)) {
        spare.socket->close();
      }
    }
    std::erase_if(spares, [](const Spare& spare) { return !spare.socket->is_open(); });
  }
  std::erase_if(spares_, [](const auto& one) { return one.second.empty(); });
  return !spares_.empty();
}

}  // namespace gpuadmit::serve
