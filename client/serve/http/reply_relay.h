// Turns an engine's reply, as it comes, into the bytes for the client.
#pragma once

#include <memory>

#include "client/serve/http/request_reader.h"

namespace gpuadmit::serve {

class ReplyRelay {
 public:
  enum class Progress { kNeedsMore, kWhole, kWebSocket };

  explicit ReplyRelay(const Request& request);
  ~ReplyRelay();

  // Takes what it can from the front of `input`, and appends to `output`.
  Result<Progress> relay(std::string& input, std::string& output);
  // At the end of the engine's connection. Returns whether that is how the reply ends.
  bool finish(std::string& output);

  // Whether any of it has been put out.
  [[nodiscard]] bool has_begun() const { return has_begun_; }
  [[nodiscard]] bool engine_keeps_alive() const;

 private:
  struct Parser;

  void begin_message();
  void put_head(std::string& output);

  const Request& request_;
  std::unique_ptr<Parser> parser_;
  Bytes head_bytes_ = 0;
  bool has_begun_ = false;
  bool chunks_ = false;
};

}  // namespace gpuadmit::serve
