#include "client/serve/http/forwarding.h"

#include "core/base/text.h"

namespace gpuadmit::serve {

using Kind = Forwarding::Outcome::Kind;

Forwarding::Forwarding(asio::io_context& io, SpareSockets& spares, std::uint16_t port,
                       std::string head, Request& request, BufferedSocket& client, Done done)
    : io_(io),
      spares_(spares),
      port_(port),
      head_(std::move(head)),
      request_(request),
      client_(client),
      done_(std::move(done)) {
  begin(spares_.take(port_));
}

Forwarding::~Forwarding() {
  if (engine_ != nullptr) {
    engine_->close();
  }
}

void Forwarding::begin(std::shared_ptr<BufferedSocket> spare) {
  // The engine may have closed a spare one just now.
  may_retry_ = spare != nullptr;
  engine_ = may_retry_ ? std::move(spare) : BufferedSocket::connect(io_, port_, *this);
  engine_->set_listener(this);
  body_sent_ = std::min(request_.body.size(), BufferedSocket::kHighWater);
  engine_->send(cat(head_, std::string_view(request_.body).substr(0, body_sent_)));
  send_body();
}

void Forwarding::send_body() {
  const std::string_view body = request_.body;
  while (body_sent_ < body.size() && engine_->unsent() == 0) {
    const std::string_view piece = body.substr(body_sent_, BufferedSocket::kHighWater);
    engine_->send(piece);
    body_sent_ += piece.size();
  }
  has_sent_all_ = body_sent_ >= body.size();
}

void Forwarding::on_sent() {
  if (!has_sent_all_) {
    send_body();
  }
  on_client_input();
}

void Forwarding::on_client_input() {
  if (is_websocket_ && engine_->unsent() == 0) {
    engine_->send(std::exchange(client_.input(), {}));
    client_.resume_reading();
  }
}

void Forwarding::on_client_sent() { relay_reply(); }

void Forwarding::on_input() {
  may_retry_ = false;
  relay_reply();
}

void Forwarding::on_end(const error_code& why) {
  if (may_retry_) {
    has_retried_ = true;
    return begin(nullptr);
  }
  if (!engine_->has_connected()) {
    // After a retry, this request may be what has killed the engine.
    const bool is_refused = why == asio::error::connection_refused && !has_retried_;
    return end(is_refused ? Kind::kUnreached : Kind::kUnanswered,
               "its engine cannot be reached: " + why.message());
  }
  engine_end_ = why;
  relay_reply();
}

// The reply stays in the engine's socket while the client is behind, which holds the engine back.
void Forwarding::relay_reply() {
  if (client_.unsent() >= BufferedSocket::kHighWater) {
    return;
  }
  std::string output;
  if (!is_websocket_) {
    const auto progress = relay_.relay(engine_->input(), output);
    if (!progress) {
      client_.send(output);
      return end(relay_.has_begun() ? Kind::kMustClose : Kind::kUnanswered,
                 progress.error().message);
    }
    if (*progress == ReplyRelay::Progress::kWhole) {
      client_.send(output);
      if (relay_.engine_keeps_alive() && has_sent_all_ && engine_->unsent() == 0 &&
          engine_->input().empty()) {
        engine_->resume_reading();
        spares_.put(port_, std::exchange(engine_, nullptr));
      }
      return end(Kind::kAnswered);
    }
    is_websocket_ = *progress == ReplyRelay::Progress::kWebSocket;
    on_client_input();
    if (relay_.has_begun() && has_sent_all_) {
      std::string().swap(request_.body);
    }
  }
  output += is_websocket_ ? std::exchange(engine_->input(), {}) : "";
  if (engine_end_) {
    const bool is_whole =
        !is_websocket_ && *engine_end_ == asio::error::eof && relay_.finish(output);
    client_.send(output);
    return end(is_whole             ? Kind::kAnswered
               : relay_.has_begun() ? Kind::kMustClose
                                    : Kind::kUnanswered,
               "its engine has closed the connection without an answer");
  }
  client_.send(output);
  engine_->resume_reading();
}

void Forwarding::end(Outcome::Kind kind, std::string why) {
  std::exchange(done_, nullptr)({kind, std::move(why)});
}

}  // namespace gpuadmit::serve
