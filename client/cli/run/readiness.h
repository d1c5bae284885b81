// Asks a server over HTTP whether it is ready, or to do something.
#pragma once

#include <optional>
#include <string>

#include "core/base/units.h"

namespace gpuadmit::cli {

struct Url {
  std::string host;
  std::string port;
  std::string target;
};

// "http://HOST[:PORT][/PATH]"
Result<Url> parse_url(std::string_view text);

struct Answer {
  unsigned status = 0;
  std::string body;

  [[nodiscard]] bool is_ok() const { return status / 100 == 2; }
};

// A GET, or else a POST of that JSON. The host is an address. Nothing where no answer comes in
// time.
std::optional<Answer> ask(const Url& url, Duration limit, const std::string& json = "");
// Whether a GET is answered with a 2xx status within a few seconds.
bool answers_ok(const Url& url);

}  // namespace gpuadmit::cli
