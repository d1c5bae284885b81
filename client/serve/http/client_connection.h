// One client's connection: its requests, one after the other, from their first byte to their
// answer.
#pragma once

#include "client/serve/http/forwarding.h"
#include "client/serve/http/pages.h"
#include "client/serve/http/route.h"

// clang-format off
#include <boost/asio/thread_pool.hpp>
// clang-format on

namespace gpuadmit::serve {

class ClientConnection;

// What all connections share.
struct Commons {
  asio::io_context& io;
  Pool& pool;
  const std::int64_t started;  // a Unix time
  std::map<const ClientConnection*, std::shared_ptr<ClientConnection>> connections;
  SpareWires spares;
  Bytes body_bytes = 0;
  // Reads large bodies, so that they hold up nobody else.
  asio::thread_pool reader{1};
};

class ClientConnection : public std::enable_shared_from_this<ClientConnection>,
                         Wire::Listener,
                         Caller {
 public:
  ClientConnection(Commons& commons, Socket socket);

  // Acts on its time limits.
  void sweep(Instant now);
  // Since when it has not sent a whole request, or kNever while it has one.
  [[nodiscard]] Instant silent_since() const;
  // Answers with this, unless it is between two requests, and closes at once.
  void evict(const Problem& problem);

 private:
  enum class State { kBetween, kHead, kBody, kFindingModel, kQueued, kForwarded, kClosing, kEnded };

  void on_input() override;
  void on_sent() override;
  void on_end(const error_code& why) override;
  void admit() override;
  void turn_away(const Problem& problem) override;

  void enter(State state);
  void read_request();
  void accept_head();
  bool hold_body(Bytes bytes);
  void dispatch();
  void find_model();
  void ask(const Result<std::string, Problem>& in_body);
  void forwarded(const Forwarding::Outcome& outcome);
  void answer(const Page& page);
  void refuse(const Problem& problem);
  void await_next();
  void end();

  Commons& commons_;
  const std::shared_ptr<Wire> wire_;
  State state_ = State::kHead;
  Instant since_ = now();
  Instant heard_ = since_;  // the last of its body
  RequestReader reader_;
  Request request_;
  Route route_;
  Bytes held_ = 0;
  Model* model_ = nullptr;
  bool was_refused_ = false;
  std::optional<Forwarding> forwarding_;
};

}  // namespace gpuadmit::serve
