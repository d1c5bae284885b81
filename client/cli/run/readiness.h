// Asks a server over HTTP whether it is ready.
#pragma once

#include <string>

#include "core/base/result.h"

namespace gpuadmit::cli {

struct Url {
  std::string host;
  std::string port;
  std::string target;
};

// "http://HOST[:PORT][/PATH]"
Result<Url> parse_url(std::string_view text);
// Whether a GET is answered with a 2xx status within a few seconds.
bool answers_ok(const Url& url);

}  // namespace gpuadmit::cli
