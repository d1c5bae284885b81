#include "client/serve/http/server.h"

#include <sys/resource.h>

#include "core/base/check.h"

namespace gpuadmit::serve {
namespace {

constexpr Duration kSweepInterval{100};

}  // namespace

// A client takes up to three descriptors: its own, its engine's, and a spare one to another engine.
std::size_t most_connections(std::size_t models) {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  return std::max<std::size_t>(saturating_sub(files.rlim_max, 64 + 2 * models) / 3, 1);
}

Server::Server(asio::io_context& io, Pool& pool)
    : context_{io, pool, std::time(nullptr)}, acceptor_(io), accept_pause_(io), sweeper_(io) {}

Status Server::listen(const std::string& address, std::uint16_t port) {
  try {
    acceptor_ = {context_.io, {asio::ip::make_address(address), port}};
  } catch (const boost::system::system_error& error) {
    return failure(ErrorCode::kFailedPrecondition, "cannot listen on ", address, ", port ", port,
                   ": ", error.code().message(), ". The file's key `listen` sets another place");
  }
  accept();
  return Done{};
}

void Server::stop_listening() {
  error_code ignored;
  acceptor_.close(ignored);
}

void Server::accept() {
  acceptor_.async_accept([this](const error_code& error, Socket socket) {
    if (!acceptor_.is_open()) {
      return;
    }
    if (!error) {
      take(std::move(socket));
      return accept();
    }
    // Descriptors or memory have run out, and to try again at once would spin.
    accept_pause_.expires_after(kSweepInterval);
    accept_pause_.async_wait([this](const error_code& /*error*/) { accept(); });
  });
}

void Server::take(Socket socket) {
  auto& connections = context_.connections;
  const auto added = std::make_shared<ClientConnection>(context_, std::move(socket));
  connections.emplace(added.get(), added);
  // Silent clients cannot keep others out. If all the others have a request, the new one goes.
  if (const std::size_t most = context_.pool.settings().max_connections;
      connections.size() > most) {
    const auto quietest = std::ranges::min_element(
        connections, {}, [](const auto& one) { return one.second->silent_since(); });
    quietest->second->evict({503, "too_many_connections",
                             cat("there are ", most, " connections already (max_connections)"),
                             std::chrono::seconds(1)});
  }
  if (!std::exchange(is_sweeping_, true)) {
    sweep();
  }
}

void Server::sweep() {
  sweeper_.expires_after(kSweepInterval);
  sweeper_.async_wait([this](const error_code& /*error*/) {
    const Instant time = now();
    for (auto next = context_.connections.begin(); next != context_.connections.end();) {
      (next++)->second->sweep(time);
    }
    is_sweeping_ = context_.spares.sweep() || has_connections();
    if (is_sweeping_) {
      sweep();
    }
  });
}

}  // namespace gpuadmit::serve
