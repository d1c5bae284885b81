#include "client/serve/http/forwarding.h"

#include "core/base/text.h"

namespace gpuadmit::serve {

using Kind = Forwarding::Outcome::Kind;

std::shared_ptr<Wire> SpareWires::take(std::uint16_t port) {
  for (std::vector<Spare>& spares = spares_[port]; !spares.empty();) {
    std::shared_ptr<Wire> wire = std::move(spares.back().wire);
    spares.pop_back();
    if (wire->is_open()) {
      return wire;
    }
  }
  return nullptr;
}

void SpareWires::put(std::uint16_t port, std::shared_ptr<Wire> wire) {
  wire->set_listener(nullptr);
  spares_[port].push_back({std::move(wire)});
}

bool SpareWires::sweep() {
  for (auto& [port, spares] : spares_) {
    for (Spare& spare : spares) {
      if (std::exchange(spare.is_old, true)) {
        spare.wire->close();
      }
    }
    std::erase_if(spares, [](const Spare& spare) { return !spare.wire->is_open(); });
  }
  std::erase_if(spares_, [](const auto& one) { return one.second.empty(); });
  return !spares_.empty();
}

Forwarding::Forwarding(asio::io_context& io, SpareWires& spares, std::uint16_t port,
                       std::string head, Request& request, Wire& client, Done done)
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

void Forwarding::begin(std::shared_ptr<Wire> spare) {
  // The engine may have closed a spare one just now.
  may_retry_ = spare != nullptr;
  engine_ = may_retry_ ? std::move(spare) : Wire::connect(io_, port_, *this);
  engine_->set_listener(this);
  body_sent_ = std::min(request_.body.size(), Wire::kEnough);
  engine_->send(cat(head_, std::string_view(request_.body).substr(0, body_sent_)));
  send_body();
}

void Forwarding::send_body() {
  const std::string_view body = request_.body;
  while (body_sent_ < body.size() && engine_->unsent() == 0) {
    const std::string_view piece = body.substr(body_sent_, Wire::kEnough);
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
    client_.read_on();
  }
}

void Forwarding::on_client_sent() { pass_on(); }

void Forwarding::on_input() {
  may_retry_ = false;
  pass_on();
}

void Forwarding::on_end(const error_code& why) {
  if (may_retry_) {
    has_retried_ = true;
    return begin(nullptr);
  }
  if (!engine_->has_connected()) {
    // After a retry, this request may be what has killed the engine.
    const bool is_refused = why == asio::error::connection_refused && !has_retried_;
    return end(is_refused ? Kind::kRefused : Kind::kUnanswered,
               "its engine cannot be reached: " + why.message());
  }
  engine_end_ = why;
  pass_on();
}

// The reply stays in the engine's wire while the client is behind, which holds the engine back.
void Forwarding::pass_on() {
  if (client_.unsent() >= Wire::kEnough) {
    return;
  }
  std::string output;
  if (!is_websocket_) {
    const auto progress = relay_.relay(engine_->input(), output);
    if (!progress) {
      client_.send(output);
      return end(relay_.has_begun() ? Kind::kOver : Kind::kUnanswered, progress.error().message);
    }
    if (*progress == ReplyRelay::Progress::kWhole) {
      client_.send(output);
      if (relay_.engine_keeps_alive() && has_sent_all_ && engine_->unsent() == 0 &&
          engine_->input().empty()) {
        engine_->read_on();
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
               : relay_.has_begun() ? Kind::kOver
                                    : Kind::kUnanswered,
               "its engine has closed the connection without an answer");
  }
  client_.send(output);
  engine_->read_on();
}

void Forwarding::end(Outcome::Kind kind, std::string why) {
  std::exchange(done_, nullptr)({kind, std::move(why)});
}

}  // namespace gpuadmit::serve
