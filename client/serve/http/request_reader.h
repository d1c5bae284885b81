// Reads one HTTP request from bytes as they come, within limits.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "client/serve/base/problem.h"

namespace gpuadmit::serve {

inline constexpr Bytes kLongestHead = 32 * kKiB;

struct Request {
  std::string method;
  std::string target;
  // As lines for the engine: none that is about this connection, or about the body's framing.
  std::string fields;
  // The lines that may hold a key, which are not among those, and the keys in them.
  std::string key_fields;
  std::vector<std::string> keys;
  std::string content_type;
  std::string body;
  bool has_body = false;
  bool knows_chunks = true;  // HTTP/1.0 does not
  bool keeps_alive = false;
  bool expects_continue = false;
  bool wants_websocket = false;

  // The head to send to an engine.
  [[nodiscard]] std::string head(std::string_view engine_target, bool with_keys) const;
};

class RequestReader {
 public:
  enum class Progress { kNeedsMore, kHead, kWhole };

  RequestReader();
  ~RequestReader();

  // Begins the next request.
  void reset(Bytes max_body);
  // Takes what it can from the front of `input`. It returns kHead once, before any of the body.
  Result<Progress, Problem> read(std::string& input, Request& request);
  [[nodiscard]] Bytes body_bytes() const;

 private:
  struct Parser;
  std::unique_ptr<Parser> parser_;
  Bytes max_body_ = 0;
  Bytes head_bytes_ = 0;
};

}  // namespace gpuadmit::serve
