#include "client/serve/http/client_connection.h"

#include <boost/asio/post.hpp>

#include "client/serve/http/body.h"
#include "core/base/text.h"

namespace gpuadmit::serve {
namespace {

// A larger body is counted against kMostBodyBytes, and is not read on the loop's thread.
constexpr Bytes kSmallBody = 64 * kKiB;
constexpr Bytes kLeastBytesPerSecond = 16 * kKiB;
// How many times client_timeout a client may pause between two requests, or leave a reply unread.
constexpr int kIdleTimeouts = 6;

// Compares in constant time, so that an answer's delay does not tell how much of a key is right.
bool has_key(const Request& request, const Argv& keys) {
  bool found = false;
  for (const std::string& given : request.keys) {
    for (const std::string& key : keys) {
      std::size_t difference = given.size() ^ key.size();
      for (std::size_t at = 0; at < key.size(); ++at) {
        difference |= static_cast<unsigned char>(key[at] ^ (at < given.size() ? given[at] : 0));
      }
      found |= difference == 0;
    }
  }
  return found;
}

}  // namespace

ClientConnection::ClientConnection(ServerContext& context, Socket socket)
    : context_(context), socket_(BufferedSocket::of(std::move(socket), *this)) {
  reader_.reset(context_.pool.settings().max_body);
}

void ClientConnection::enter(State state) {
  state_ = state;
  last_input_ = since_ = now();
}

void ClientConnection::on_input() {
  if (state_ == State::kClosing) {
    socket_->input().clear();
  } else if (state_ == State::kForwarded) {
    forwarding_.value().on_client_input();
  } else {
    read_request();
  }
}

void ClientConnection::on_sent() {
  if (state_ == State::kForwarded) {
    forwarding_.value().on_client_sent();
  } else if (state_ == State::kClosing || state_ == State::kBetween) {
    since_ = now();
    read_request();
  }
}

void ClientConnection::on_end(const error_code& /*why*/) { end(); }

void ClientConnection::read_request() {
  if (state_ == State::kBetween && !socket_->input().empty() && socket_->unsent() == 0) {
    enter(State::kHead);
    reader_.reset(context_.pool.settings().max_body);
  }
  while (state_ == State::kHead || state_ == State::kBody) {
    const auto progress = reader_.read(socket_->input(), request_);
    if (!progress) {
      refuse(progress.error());
    } else if (*progress == RequestReader::Progress::kHead) {
      accept_head();
    } else if (!count_body(std::max(reader_.body_bytes(), request_.body.size()))) {
      refuse({503, "too_many_bodies",
              cat("the bodies of all requests are larger than ", format_size(kMostBodyBytes)),
              std::chrono::seconds(1)});
    } else if (*progress == RequestReader::Progress::kWhole) {
      dispatch();
    } else {
      last_input_ = now();
      break;
    }
  }
  socket_->resume_reading();
}

// Makes every check that needs no body, so that no body is read in vain.
void ClientConnection::accept_head() {
  const Pool& pool = context_.pool;
  auto route = find_route(
      request_.target, [&](std::string_view name) { return pool.find(name) != nullptr; },
      pool.settings().private_paths);
  std::optional<Problem> problem;
  const bool is_open =
      pool.settings().keys.empty() || (route && route->kind == Route::Kind::kHealth);
  if (!is_open && !has_key(request_, pool.settings().keys)) {
    problem = {401, "invalid_api_key",
               request_.keys.empty() ? "a key is needed, as in Authorization: Bearer KEY"
                                     : "that is not one of the keys"};
  } else if (pool.is_closing()) {
    problem = {503, "stopping", "gpuadmit serve is stopping", std::chrono::seconds(5)};
  } else if (!route) {
    problem = route.error();
  } else if (route->kind != Route::Kind::kEngine && request_.method != "GET" &&
             request_.method != "HEAD") {
    problem = {405, "method_not_allowed", "this route takes only GET and HEAD"};
  }
  if (problem) {
    request_.keeps_alive = request_.keeps_alive && !request_.has_body;
    return answer(page_of(*problem));
  }
  route_ = *std::move(route);
  enter(State::kBody);
  if (request_.expects_continue && request_.has_body && request_.knows_chunks) {
    socket_->send("HTTP/1.1 100 Continue\r\n\r\n");
  }
}

bool ClientConnection::count_body(Bytes bytes) {
  bytes = bytes > kSmallBody ? bytes : 0;
  context_.body_bytes += bytes - std::exchange(counted_body_bytes_, bytes);
  return bytes == 0 || context_.body_bytes <= kMostBodyBytes;
}

void ClientConnection::dispatch() {
  const Pool& pool = context_.pool;
  switch (route_.kind) {
    case Route::Kind::kHealth:
      return answer(health_page());
    case Route::Kind::kMetrics:
      return answer(metrics_page(pool, context_.connections.size()));
    case Route::Kind::kAllModels:
      return answer(models_page(pool, nullptr, context_.started));
    case Route::Kind::kOneModel:
      return answer(pool.find(route_.model) == nullptr
                        ? page_of(unknown_model(pool, route_.model))
                        : models_page(pool, pool.find(route_.model), context_.started));
    case Route::Kind::kEngine:
      return find_model();
  }
}

void ClientConnection::find_model() {
  if (route_.is_named) {
    return enqueue(route_.model);
  }
  if (request_.body.size() <= kSmallBody) {
    return enqueue(model_in_body(request_.content_type, request_.body));
  }
  // Nothing else touches the request in this state, and the connection lives until it is back.
  enter(State::kFindingModel);
  asio::post(context_.body_reader, [self = shared_from_this()]() mutable {
    auto name = model_in_body(self->request_.content_type, self->request_.body);
    asio::io_context& io = self->context_.io;
    asio::post(io, [back = std::move(self), found = std::move(name)] {
      if (back->state_ == State::kFindingModel) {
        back->enqueue(found);
      } else {
        back->count_body(0);  // the client has gone meanwhile
      }
    });
  });
}

void ClientConnection::enqueue(const Result<std::string, Problem>& in_body) {
  if (!in_body && route_.model.empty()) {
    return answer(page_of(in_body.error()));
  }
  const std::string& name = in_body ? *in_body : route_.model;
  model_ = context_.pool.find(name);
  if (model_ == nullptr) {
    return answer(page_of(unknown_model(context_.pool, name)));
  }
  state_ = State::kQueued;
  was_requeued_ = false;
  model_->enqueue(*this, now());
}

void ClientConnection::admit() {
  state_ = State::kForwarded;
  // Where we check no keys, the engine may.
  std::string head = request_.head(model_->settings().start.prefix() + route_.target,
                                   context_.pool.settings().keys.empty());
  forwarding_.emplace(context_.io, context_.spares, model_->keeper()->port(), std::move(head),
                      request_, *socket_,
                      [this](const Forwarding::Outcome& outcome) { on_forwarded(outcome); });
}

void ClientConnection::turn_away(const Problem& problem) { answer(page_of(problem)); }

void ClientConnection::on_forwarded(const Forwarding::Outcome& outcome) {
  using Kind = Forwarding::Outcome::Kind;
  forwarding_.reset();
  if (outcome.kind == Kind::kUnreached && !std::exchange(was_requeued_, true)) {
    state_ = State::kQueued;
    return model_->requeue(*this, now());
  }
  request_.keeps_alive = request_.keeps_alive && outcome.kind != Kind::kMustClose;
  if (outcome.kind == Kind::kAnswered || outcome.kind == Kind::kMustClose) {
    await_next();
  } else {
    answer(page_of(model_->failure(outcome.why)));
  }
  model_->finish(now());
}

void ClientConnection::answer(const Page& page) {
  request_.keeps_alive = request_.keeps_alive && !context_.pool.is_closing();
  socket_->send(page.text(request_));
  await_next();
}

// Also closes the connection, since the next request cannot be told from the rest of this one.
void ClientConnection::refuse(const Problem& problem) {
  request_.keeps_alive = false;
  answer(page_of(problem));
}

void ClientConnection::await_next() {
  enter(request_.keeps_alive ? State::kBetween : State::kClosing);
  Request done;
  std::swap(request_, done);
  count_body(0);
  if (state_ == State::kClosing) {
    // To close with input unread would reset the connection, and could lose the answer.
    reader_.reset(0);
    socket_->input().clear();
    socket_->end_output();
    socket_->resume_reading();
  } else if (!socket_->input().empty()) {
    asio::post(context_.io, [self = shared_from_this()] { self->read_request(); });
  }
}

void ClientConnection::sweep(Instant now) {
  const Duration timeout = context_.pool.settings().client_timeout;
  const bool has_sent_all = socket_->unsent() == 0;
  if (state_ == State::kForwarded) {
    count_body(request_.body.size());
  }
  if (socket_->is_broken() ||
      now >= core::postponed(socket_->stalled_since(), kIdleTimeouts * timeout) ||
      (has_sent_all && state_ == State::kBetween && now >= since_ + kIdleTimeouts * timeout) ||
      (has_sent_all && state_ == State::kClosing && now >= since_ + timeout) ||
      (has_sent_all && context_.pool.is_closing() && state_ != State::kBody &&
       silent_since() != kNever)) {
    return end();
  }
  const Duration earned = std::chrono::seconds(reader_.body_bytes() / kLeastBytesPerSecond);
  if (state_ == State::kHead && now >= since_ + timeout) {
    refuse(
        {408, "too_slow",
         cat("no whole request has come within ", format_duration(timeout), " (client_timeout)")});
  } else if (state_ == State::kBody && now >= std::min(last_input_, since_ + earned) + timeout) {
    refuse(
        {408, "too_slow",
         cat("the body has paused for ", format_duration(timeout), " (client_timeout), or comes ",
             "at less than ", format_size(kLeastBytesPerSecond), " a second")});
  }
}

Instant ClientConnection::silent_since() const {
  if (state_ == State::kBody) {
    return last_input_;
  }
  const bool is_silent =
      state_ == State::kBetween || state_ == State::kHead || state_ == State::kClosing;
  return is_silent && socket_->unsent() == 0 ? since_ : kNever;
}

void ClientConnection::evict(const Problem& problem) {
  if (state_ == State::kHead || state_ == State::kBody) {
    refuse(problem);
  }
  end();
}

void ClientConnection::end() {
  const State last = std::exchange(state_, State::kEnded);
  if (last == State::kEnded) {
    return;
  }
  socket_->close();
  forwarding_.reset();
  if (last != State::kFindingModel) {
    count_body(0);
  }
  if (last == State::kQueued) {
    model_->withdraw(*this, now());
  } else if (last == State::kForwarded) {
    model_->finish(now());
  }
  // Its own methods are still on the stack, so it must outlive this turn of the loop.
  asio::post(context_.io, [self = shared_from_this()] {});
  context_.connections.erase(this);
}

}  // namespace gpuadmit::serve
