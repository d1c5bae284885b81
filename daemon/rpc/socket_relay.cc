#include "daemon/rpc/socket_relay.h"

#include <fcntl.h>

#include <utility>  // Boost 1.74 uses std::exchange without it

// clang-format off
#include <boost/asio/io_context.hpp>
#include <boost/asio/local/stream_protocol.hpp>
#include <boost/asio/write.hpp>
// clang-format on

#include "os/unix_socket.h"

namespace gpuadmit::daemon {
namespace {

namespace asio = boost::asio;
using Protocol = asio::local::stream_protocol;
using boost::system::error_code;

struct End {
  Protocol::socket socket;
  std::array<char, 8 * kKiB> bytes_read{};
};

// It reads no more until all has been written, so a client that stops reading holds gRPC back.
void copy(const std::shared_ptr<End>& from, const std::shared_ptr<End>& to) {
  const auto go_on = [=](error_code error, std::size_t /*size*/) {
    if (error) {
      to->socket.shutdown(Protocol::socket::shutdown_send, error);
    } else {
      copy(from, to);
    }
  };
  from->socket.async_read_some(
      asio::buffer(from->bytes_read), [=](error_code error, std::size_t size) {
        if (error) {
          go_on(error, 0);
        } else {
          asio::async_write(to->socket, asio::buffer(from->bytes_read, size), go_on);
        }
      });
}

// Only the operations under way own the ends, so both close when both directions have finished.
struct Relay : Loop::Watch {
  ~Relay() override {
    for (const std::weak_ptr<End>& weak : ends) {
      if (const auto end = weak.lock()) {
        error_code ignored;
        end->socket.close(ignored);
      }
    }
  }
  std::array<std::weak_ptr<End>, 2> ends;
};

}  // namespace

std::unique_ptr<Loop::Watch> insert_relay(Loop& loop, const os::Fd& socket, const std::string& name,
                                          int lowest_number) {
  const auto take = [&](const os::Fd& fd) {
    auto end = std::make_shared<End>(End{Protocol::socket(loop.io())});
    os::Fd moved(fcntl(fd.get(), F_DUPFD_CLOEXEC, lowest_number));
    error_code error;
    if (end->socket.assign(Protocol(), moved.get(), error); error) {
      return std::shared_ptr<End>();
    }
    moved.release();
    return end;
  };
  const auto pair = os::socket_pair();
  const auto client = take(socket);
  const auto named = pair ? take((*pair)[0]) : nullptr;
  const Protocol::endpoint address('\0' + name);
  if (!client || !named ||
      bind((*pair)[0].get(), address.data(), static_cast<socklen_t>(address.size())) != 0 ||
      fcntl((*pair)[1].get(), F_SETFL, O_NONBLOCK) != 0 ||
      dup3((*pair)[1].get(), socket.get(), O_CLOEXEC) < 0) {
    return nullptr;
  }
  copy(client, named);
  copy(named, client);
  auto relay = std::make_unique<Relay>();
  relay->ends = {client, named};
  return relay;
}

}  // namespace gpuadmit::daemon
