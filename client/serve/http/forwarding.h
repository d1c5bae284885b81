// One request's trip to an engine, and its reply's way back. To destroy it is to cancel it.
#pragma once

#include <functional>

#include "client/serve/http/reply_relay.h"
#include "client/serve/http/spare_sockets.h"

namespace gpuadmit::serve {

class Forwarding : BufferedSocket::Listener {
 public:
  struct Outcome {
    enum class Kind {
      kAnswered,
      kUnreached,   // the engine has seen nothing of the request
      kUnanswered,  // and the client nothing of a reply
      kMustClose,   // the reply was cut short, or was a WebSocket
    };
    Kind kind = Kind::kAnswered;
    std::string why;
  };
  // It may destroy the forwarding.
  using Done = std::function<void(const Outcome&)>;

  // The request's body is dropped once the reply has begun.
  Forwarding(asio::io_context& io, SpareSockets& spares, std::uint16_t port, std::string head,
             Request& request, BufferedSocket& client, Done done);
  Forwarding(const Forwarding&) = delete;
  Forwarding& operator=(const Forwarding&) = delete;
  ~Forwarding() override;

  // The client has sent something, or has taken what waited for it.
  void on_client_input();
  void on_client_sent();

 private:
  void begin(std::shared_ptr<BufferedSocket> spare);
  void send_body();
  void end(Outcome::Kind kind, std::string why = "");
  void on_input() override;
  void on_sent() override;
  void on_end(const error_code& why) override;
  void relay_reply();

  asio::io_context& io_;
  SpareSockets& spares_;
  const std::uint16_t port_;
  const std::string head_;
  Request& request_;
  BufferedSocket& client_;
  Done done_;
  std::shared_ptr<BufferedSocket> engine_;
  ReplyRelay relay_{request_};
  std::size_t body_sent_ = 0;
  bool has_sent_all_ = false;
  bool may_retry_ = false;
  bool has_retried_ = false;
  bool is_websocket_ = false;
  std::optional<error_code> engine_end_;
};

}  // namespace gpuadmit::serve
