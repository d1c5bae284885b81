// What a proxy passes on of a message's fields.
#pragma once

#include <utility>  // Boost 1.74 uses std::exchange without it

// clang-format off
#include <boost/beast/http/fields.hpp>
#include <boost/beast/http/rfc7230.hpp>
// clang-format on

namespace gpuadmit::serve {

namespace http = boost::beast::http;

inline std::string_view text_of(boost::beast::string_view text) {
  return {text.data(), text.size()};
}

// Whether it is about one connection, or about how the body is framed there.
inline bool is_for_one_hop(const http::fields& all, const http::fields::value_type& one) {
  switch (one.name()) {
    case http::field::connection:
    case http::field::expect:
    case http::field::keep_alive:
    case http::field::proxy_connection:
    case http::field::te:
    case http::field::trailer:
    case http::field::transfer_encoding:
    case http::field::upgrade:
      return true;
    case http::field::content_length:
    case http::field::content_type:
    case http::field::host:
      return false;
    default:
      return http::token_list(all[http::field::connection]).exists(one.name_string());
  }
}

inline void append_field(std::string& lines, const http::fields::value_type& field) {
  lines.append(text_of(field.name_string()))
      .append(": ")
      .append(text_of(field.value()))
      .append("\r\n");
}

}  // namespace gpuadmit::serve
