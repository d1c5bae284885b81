// One TCP connection: what has come in, and what is still to go out.
#pragma once

#include <memory>
#include <string>

#include "client/serve/base/loop.h"

// clang-format off
#include <boost/asio/ip/tcp.hpp>
// clang-format on

namespace gpuadmit::serve {

using Socket = asio::basic_stream_socket<asio::ip::tcp, asio::io_context::executor_type>;

// No method calls the listener: that happens only from the loop.
class BufferedSocket : public std::enable_shared_from_this<BufferedSocket> {
 public:
  // Reading pauses while input() holds this much, and a sender should pause while unsent() does.
  static constexpr std::size_t kHighWater = 64 * kKiB;

  class Listener {
   public:
    virtual ~Listener() = default;
    virtual void on_input() = 0;
    // What could not be sent at once has gone out.
    virtual void on_sent() = 0;
    // The socket is closed, though input() may still hold something.
    virtual void on_end(const error_code& why) = 0;
  };

  static std::shared_ptr<BufferedSocket> of(Socket accepted, Listener& listener);
  // What is sent meanwhile waits.
  static std::shared_ptr<BufferedSocket> connect(asio::io_context& io, std::uint16_t port,
                                                 Listener& listener);
  explicit BufferedSocket(Socket socket) : socket_(std::move(socket)) {}

  // Without one, any input closes the socket.
  void set_listener(Listener* listener) { listener_ = listener; }
  [[nodiscard]] std::string& input() { return input_; }
  // Call it after taking from input() outside on_input().
  void resume_reading();

  void send(std::string_view data);
  [[nodiscard]] std::size_t unsent() const { return output_.size(); }
  // Since when the peer has taken nothing of what waits for it, or kNever.
  [[nodiscard]] core::Instant stalled_since() const { return stalled_since_; }
  // The peer sees the end once it has had everything.
  void end_output();

  void close();
  [[nodiscard]] bool is_open() const { return !is_closed_; }
  // Whether what is sent is lost, since the peer has gone.
  [[nodiscard]] bool is_broken() const { return is_broken_; }
  [[nodiscard]] bool has_connected() const { return has_connected_; }

 private:
  static constexpr std::size_t kBlock = 16 * kKiB;

  void begin();
  // Returns how much is no longer to be sent.
  std::size_t write(std::string_view data);
  void await_room();
  void flush();
  void end(const error_code& why);

  Socket socket_;
  Listener* listener_ = nullptr;
  // Not initialised, so that a quiet stream touches only its first page.
  const std::unique_ptr<char[]> block_ = std::make_unique_for_overwrite<char[]>(kBlock);
  std::string input_;
  std::string output_;
  core::Instant stalled_since_ = core::kNever;
  bool has_connected_ = false;
  bool is_reading_ = false;
  bool ends_output_ = false;
  bool is_broken_ = false;
  bool is_closed_ = false;
};

}  // namespace gpuadmit::serve
