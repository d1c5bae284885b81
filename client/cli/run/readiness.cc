#include "client/cli/run/readiness.h"

#include <nss.h>

#include <utility>  // Boost 1.74 uses std::exchange without it

// clang-format off
#include <boost/asio/ip/tcp.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>
// clang-format on

#include "core/base/check.h"

namespace gpuadmit::cli {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using boost::system::error_code;

constexpr std::chrono::seconds kAnswerLimit{5};

std::optional<Answer> ask_at(const asio::ip::tcp::endpoint& endpoint, const Url& url,
                             Duration limit, const std::string& json, bool wants_body) {
  http::request<http::string_body> request(json.empty() ? http::verb::get : http::verb::post,
                                           url.target, 11, json);
  const bool is_ipv6 = url.host.find(':') != std::string::npos;
  request.set(http::field::host, cat(is_ipv6 ? cat("[", url.host, "]") : url.host, ":", url.port));
  if (!json.empty()) {
    request.set(http::field::content_type, "application/json");
  }
  request.keep_alive(false);
  request.prepare_payload();
  boost::beast::flat_buffer buffer;
  http::response_parser<http::string_body> response;
  asio::io_context io;
  asio::ip::tcp::socket socket(io);
  const auto ignore = [](error_code, std::size_t) {};
  socket.async_connect(endpoint, [&](error_code error) {
    if (!error && http::write(socket, request, error) > 0) {
      wants_body ? http::async_read(socket, buffer, response, ignore)
                 : http::async_read_header(socket, buffer, response, ignore);
    }
  });
  io.run_for(limit);
  if (!response.is_header_done()) {
    return std::nullopt;
  }
  return Answer{response.get().result_int(), response.get().body()};
}

}  // namespace

Result<Url> parse_url(std::string_view text) {
  constexpr std::string_view kScheme = "http://";
  const auto wrong = [&] {
    return invalid(quote(text), " is not a URL like http://127.0.0.1:8000/health");
  };
  if (!lowercase(text).starts_with(kScheme) || printable(text) != text ||
      text.find(' ') != std::string_view::npos) {
    return wrong();
  }
  const std::string_view rest = text.substr(kScheme.size());
  std::string_view host = rest.substr(0, rest.find('/'));
  Url url{.port = "80",
          .target = host.size() == rest.size() ? "/" : std::string(rest.substr(host.size()))};
  if (const std::size_t colon = host.rfind(':');
      colon != std::string_view::npos && !host.ends_with(']')) {
    url.port = host.substr(colon + 1);
    host = host.substr(0, colon);
  }
  url.host = host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
  if (url.host.empty() || parse_integer<std::uint16_t>(url.port).value_or(0) == 0) {
    return wrong();
  }
  return url;
}

std::optional<Answer> ask(const Url& url, Duration limit, const std::string& json) {
  const asio::ip::tcp::endpoint endpoint(asio::ip::make_address(url.host),
                                         parse_integer<std::uint16_t>(url.port).value());
  return ask_at(endpoint, url, limit, json, true);
}

bool answers_ok(const Url& url) {
  // These two sources are built into glibc. Any other that the image's nsswitch.conf names would
  // load the image's C library, if it has one, into this static program.
  [[maybe_unused]] static const int configured = __nss_configure_lookup("hosts", "files dns");
  // A bare image has no /etc/hosts.
  if (url.host == "localhost") {
    return answers_ok({"127.0.0.1", url.port, url.target}) ||
           answers_ok({"::1", url.port, url.target});
  }
  asio::io_context io;
  error_code ignored;
  for (const auto& entry : asio::ip::tcp::resolver(io).resolve(
           url.host, url.port, asio::ip::resolver_base::numeric_service, ignored)) {
    if (ask_at(entry.endpoint(), url, kAnswerLimit, "", false).value_or(Answer()).is_ok()) {
      return true;
    }
  }
  return false;
}

}  // namespace gpuadmit::cli
