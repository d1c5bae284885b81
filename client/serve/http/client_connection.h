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
struct ServerContext {
  asio::io_context& io;
  Pool& pool;
  const std::int64_t started;  // a Unix time
  std::map<const ClientConnection*, std::shared_ptr<ClientConnection>> connections;
  SpareSockets spares;
  Bytes body_bytes = 0;
  // Reads large bodies, so that they hold up nobody else.
  asio::thread_pool body_reader{1};
};

class ClientConnection : public std::enable_shared_from_this<ClientConnection>,
                         BufferedSocket::Listener,
                         PendingRequest {
 public:
  ClientConnection(ServerContext& context, Socket socket);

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
  // Against kMostBodyBytes, in place of what it had counted. Returns whether that fits.
  bool count_body(Bytes bytes);
  void dispatch();
  void find_model();
  void enqueue(const Result<std::string, Problem>& in_body);
  void on_forwarded(const Forwarding::Outcome& outcome);
  void answer(const Page& page);
  void refuse(const Problem& problem);
  void await_next();
  void end();

  ServerContext& context_;
  const std::shared_ptr<BufferedSocket> socket_;
  State state_ = State::kHead;
  Instant since_ = now();
  Instant last_input_ = since_;  // when some of the request last came
  RequestReader reader_;
  Request request_;
  Route route_;
  Bytes counted_body_bytes_ = 0;
  Model* model_ = nullptr;
  bool was_requeued_ = false;
  std::optional<Forwarding> forwarding_;
};

}  // namespace gpuadmit::serve
