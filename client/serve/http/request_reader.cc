#include "client/serve/http/request_reader.h"

#include "client/serve/http/hop_fields.h"
#include "core/base/text.h"

// clang-format off
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
// clang-format on

namespace gpuadmit::serve {
namespace {

using RequestParser = http::request_parser<http::string_body>;
using boost::beast::iequals;

Problem malformed(std::string_view why) {
  return {400, "bad_request", cat("this is not a request of HTTP/1.1: ", why)};
}

std::optional<Problem> take_head(const RequestParser& parser, Request& request) {
  const auto& head = parser.get();
  const std::size_t encodings = head.count(http::field::transfer_encoding);
  if (encodings > 1 ||
      (encodings == 1 && !iequals(head[http::field::transfer_encoding], "chunked"))) {
    return malformed("the only Transfer-Encoding is chunked");
  }
  request = {
      .method = std::string(head.method_string()),
      .target = std::string(head.target()),
      .content_type = std::string(head[http::field::content_type]),
      .has_body = !parser.is_done(),
      .knows_chunks = head.version() >= 11,
      .keeps_alive = head.version() >= 11 && parser.keep_alive(),
      .expects_continue = iequals(head[http::field::expect], "100-continue"),
      .wants_websocket = parser.upgrade() && iequals(head[http::field::upgrade], "websocket")};
  request.fields.reserve(512);
  for (const auto& field : head) {
    std::string_view value = text_of(field.value());
    if (field.name() == http::field::authorization || iequals(field.name_string(), "x-api-key")) {
      value.remove_prefix(iequals(field.value().substr(0, 7), "bearer ") ? 7 : 0);
      request.keys.emplace_back(trim(value));
      append_field(request.key_fields, field);
    } else if (field.name() != http::field::content_length && !is_for_one_hop(head, field)) {
      append_field(request.fields, field);
    }
  }
  if (head.count(http::field::host) == 0) {
    request.fields += "Host: 127.0.0.1\r\n";
  }
  return std::nullopt;
}

}  // namespace

std::string Request::head(std::string_view engine_target, bool with_keys) const {
  const bool has_length = has_body || (method != "GET" && method != "HEAD");
  return cat(method, " ", engine_target, " HTTP/1.1\r\n", fields, with_keys ? key_fields : "",
             wants_websocket ? "Connection: Upgrade\r\nUpgrade: websocket\r\n" : "",
             has_length ? cat("Content-Length: ", body.size(), "\r\n") : "", "\r\n");
}

struct RequestReader::Parser : std::optional<RequestParser> {};

RequestReader::RequestReader() : parser_(std::make_unique<Parser>()) {}
RequestReader::~RequestReader() = default;

void RequestReader::reset(Bytes max_body) {
  RequestParser& parser = parser_->emplace();
  parser.header_limit(kLongestHead);
  parser.body_limit(max_body);
  max_body_ = max_body;
  head_bytes_ = 0;
}

Bytes RequestReader::body_bytes() const { return parser_->value().get().body().size(); }

Result<RequestReader::Progress, Problem> RequestReader::read(std::string& input, Request& request) {
  RequestParser& parser = parser_->value();
  if (!parser.got_some()) {
    input.erase(0, input.find_first_not_of("\r\n"));  // some clients end a body with an extra line
  }
  std::string_view rest = input;
  const bool had_head = parser.is_header_done();
  boost::system::error_code error;
  while (!error && !rest.empty() && !parser.is_done() && parser.is_header_done() == had_head) {
    // The size of a chunk's line and of trailers has no other limit.
    const std::size_t offered = std::min<std::size_t>(rest.size(), kLongestHead);
    const std::size_t taken = parser.put(boost::asio::const_buffer(rest.data(), offered), error);
    if (error == http::error::need_more && taken == 0 && offered == kLongestHead) {
      error = http::error::header_limit;
    } else if (error == http::error::need_more && taken > 0) {
      error = {};
    }
    rest.remove_prefix(taken);
  }
  // The parser's own limit starts afresh with each piece.
  head_bytes_ += had_head ? 0 : input.size() - rest.size();
  input.erase(0, input.size() - rest.size());
  if (error == http::error::header_limit || head_bytes_ > kLongestHead) {
    return Problem{431, "head_too_large",
                   cat("the request's head is larger than ", format_size(kLongestHead))};
  }
  if (error == http::error::body_limit) {
    return Problem{413, "body_too_large",
                   cat("the body is larger than ", format_size(max_body_), " (max_body)")};
  }
  if (error && error != http::error::need_more) {
    return malformed(error.message());
  }
  if (parser.is_header_done() && !had_head) {
    const std::optional<Problem> problem = take_head(parser, request);
    return problem ? Result<Progress, Problem>(*problem) : Progress::kHead;
  }
  if (!parser.is_done()) {
    return Progress::kNeedsMore;
  }
  request.body = std::move(parser.get().body());
  return Progress::kWhole;
}

}  // namespace gpuadmit::serve
