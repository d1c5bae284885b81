// Connections to engines that have just been used. They are not kept long: llama.cpp gives each a
// thread, of which it has few.
#pragma once

#include <map>
#include <vector>

#include "client/serve/http/buffered_socket.h"

namespace gpuadmit::serve {

class SpareSockets {
 public:
  // Or null.
  std::shared_ptr<BufferedSocket> take(std::uint16_t port);
  void put(std::uint16_t port, std::shared_ptr<BufferedSocket> socket);
  // Closes those that have not been used since the last call. Returns whether any is left.
  bool sweep();

 private:
  struct Spare {
    std::shared_ptr<BufferedSocket> socket;
    bool is_old = false;
  };
  std::map<std::uint16_t, std::vector<Spare>> spares_;
};

}  // namespace gpuadmit::serve
