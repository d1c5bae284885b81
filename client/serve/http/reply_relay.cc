#include "client/serve/http/reply_relay.h"

#include <fmt/core.h>

#include "client/serve/http/hop_fields.h"
#include "core/base/check.h"

// clang-format off
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/basic_dynamic_body.hpp>
#include <boost/beast/http/parser.hpp>
// clang-format on

namespace gpuadmit::serve {
namespace {

using ReplyParser = http::response_parser<http::basic_dynamic_body<boost::beast::flat_buffer>>;

constexpr std::string_view kLastChunk = "0\r\n\r\n";

}  // namespace

struct ReplyRelay::Parser : std::optional<ReplyParser> {};

ReplyRelay::ReplyRelay(const Request& request)
    : request_(request), parser_(std::make_unique<Parser>()) {
  begin_message();
}

ReplyRelay::~ReplyRelay() = default;

void ReplyRelay::begin_message() {
  ReplyParser& parser = parser_->emplace();
  parser.header_limit(kLongestHead);
  parser.body_limit(kMaxBytes);
  parser.skip(request_.method == "HEAD");
}

bool ReplyRelay::engine_keeps_alive() const { return parser_->value().keep_alive(); }

void ReplyRelay::put_head(std::string& output) {
  const ReplyParser& parser = parser_->value();
  const auto& head = parser.get();
  has_begun_ = true;
  chunks_ = request_.knows_chunks && !parser.is_done() && !parser.content_length();
  output += cat("HTTP/1.1 ", head.result_int(), " ", text_of(head.reason()), "\r\n");
  for (const auto& field : head) {
    if (!is_for_one_hop(head, field)) {
      append_field(output, field);
    }
  }
  output += chunks_ ? "Transfer-Encoding: chunked\r\n" : "";
  output += head.result() == http::status::switching_protocols
                ? "Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
            : request_.keeps_alive ? "\r\n"
                                   : "Connection: close\r\n\r\n";
}

Result<ReplyRelay::Progress> ReplyRelay::relay(std::string& input, std::string& output) {
  std::string_view rest = input;
  bool is_websocket = false;
  while (!rest.empty() && !parser_->value().is_done()) {
    ReplyParser& parser = parser_->value();
    boost::system::error_code error;
    const std::size_t offered = std::min<std::size_t>(rest.size(), kLongestHead);
    const std::size_t taken = parser.put(boost::asio::const_buffer(rest.data(), offered), error);
    rest.remove_prefix(taken);
    head_bytes_ += has_begun_ ? 0 : taken;
    if (head_bytes_ > kLongestHead) {
      error = http::error::header_limit;
    }
    if (error == http::error::need_more && taken == 0 && offered < kLongestHead) {
      break;
    }
    if (error && (error != http::error::need_more || taken == 0)) {
      return invalid("its engine's reply is not HTTP: ", error.message());
    }
    if (!has_begun_ && parser.is_header_done()) {
      const unsigned status = parser.get().result_int();
      if (status < 100) {
        return invalid("its engine's reply is not HTTP: it has status ", status);
      }
      is_websocket = status == 101 && request_.wants_websocket;
      if (status / 100 == 1 && !is_websocket) {
        begin_message();  // the real reply follows an interim one
      } else {
        put_head(output);
      }
    }
  }
  input.erase(0, input.size() - rest.size());
  ReplyParser& parser = parser_->value();
  if (boost::beast::flat_buffer& body = parser.get().body(); body.size() > 0) {
    output += chunks_ ? fmt::format("{:x}\r\n", body.size()) : "";
    output.append(static_cast<const char*>(body.data().data()), body.size());
    output += chunks_ ? "\r\n" : "";
    body.clear();
  }
  if (!parser.is_done()) {
    return Progress::kNeedsMore;
  }
  output += chunks_ ? kLastChunk : "";
  return is_websocket ? Progress::kWebSocket : Progress::kWhole;
}

bool ReplyRelay::finish(std::string& output) {
  const bool is_whole = has_begun_ && parser_->value().need_eof();
  output += is_whole && chunks_ ? kLastChunk : "";
  return is_whole;
}

}  // namespace gpuadmit::serve
