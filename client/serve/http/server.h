// Accepts clients, up to a limit, and holds their connections to their time limits.
#pragma once

#include "client/serve/http/client_connection.h"

// clang-format off
#include <boost/asio/steady_timer.hpp>
// clang-format on

namespace gpuadmit::serve {

class Server {
 public:
  Server(asio::io_context& io, Pool& pool);

  Status listen(const std::string& address, std::uint16_t port);
  // Connections end as soon as they have no request, once the pool is closing.
  void stop_listening();
  [[nodiscard]] bool has_connections() const { return !context_.connections.empty(); }

 private:
  void accept();
  void take(Socket socket);
  void sweep();

  ServerContext context_;
  asio::basic_socket_acceptor<asio::ip::tcp, asio::io_context::executor_type> acceptor_;
  asio::steady_timer accept_pause_;
  asio::steady_timer sweeper_;
  bool is_sweeping_ = false;
};

// How many clients the limit on open files allows. It raises that as far as it may.
std::size_t most_connections(std::size_t models);

}  // namespace gpuadmit::serve
