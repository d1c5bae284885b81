#include "core/base/text.h"

#include <fmt/format.h>
#include <utf8cpp/utf8.h>

#include <algorithm>
#include <boost/algorithm/string/case_conv.hpp>
#include <boost/algorithm/string/classification.hpp>
#include <boost/algorithm/string/find_iterator.hpp>
#include <boost/algorithm/string/finder.hpp>
#include <boost/algorithm/string/trim.hpp>
#include <limits>
#include <numeric>

namespace gpuadmit {
namespace {

bool steers_a_terminal(char32_t code) {
  return code < 0x20 || (code >= 0x7f && code < 0xa0) || (code >= 0x2028 && code <= 0x202e) ||
         (code >= 0x2066 && code <= 0x2069);
}

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = row[i];
      row[i] = std::min({replaced, row[i] + 1, row[i - 1] + 1});
    }
  }
  return row.back();
}

std::string escaped(std::string_view bytes) {
  const auto* first = reinterpret_cast<const unsigned char*>(bytes.data());
  return fmt::format("\\x{:02x}", fmt::join(first, first + bytes.size(), "\\x"));
}

}  // namespace

std::string concatenate(std::string_view format, fmt::format_args parts) {
  return fmt::vformat(format, parts);
}

std::string lowercase(std::string_view text) {
  return boost::to_lower_copy(std::string(text), std::locale::classic());
}

std::string_view trim(std::string_view text) {
  const auto kept =
      boost::trim_copy_if(boost::make_iterator_range(text), boost::is_any_of(" \t\r\n"));
  return {kept.begin(), kept.end()};
}

std::vector<std::string_view> split(std::string_view text, std::string_view separators) {
  const auto is_in_word = [&](char letter) {
    return separators.find(letter) == std::string_view::npos;
  };
  const auto words = boost::token_finder(is_in_word, boost::token_compress_on);
  std::vector<std::string_view> pieces;
  for (auto piece = boost::make_find_iterator(text, words); !piece.eof(); ++piece) {
    pieces.emplace_back(piece->begin(), piece->end());
  }
  return pieces;
}

std::string join(const std::vector<std::string>& pieces, std::string_view separator) {
  return fmt::to_string(fmt::join(pieces, separator));
}

bool is_utf8(std::string_view text) { return utf8::is_valid(text.begin(), text.end()); }

std::string printable(std::string_view text) {
  std::string shown;
  for (auto next = text.begin(); next != text.end();) {
    for (const auto invalid = utf8::find_invalid(next, text.end()); next != invalid;) {
      const auto start = next;
      const bool steers = steers_a_terminal(utf8::unchecked::next(next));
      steers ? shown.append(escaped({start, next})) : shown.append(start, next);
    }
    if (next != text.end()) {
      shown += escaped({next++, 1});
    }
  }
  return shown;
}

std::string quote(std::string_view text) {
  constexpr std::size_t kLongest = 80;
  return cat("\"", printable(text.substr(0, kLongest)), text.size() > kLongest ? "...\"" : "\"");
}

std::string_view nearest(std::string_view word, const std::vector<std::string_view>& candidates) {
  const std::string lower = lowercase(word.substr(0, 64));
  std::string_view best;
  std::size_t least = std::numeric_limits<std::size_t>::max();
  for (const std::string_view candidate : candidates) {
    if (const std::size_t distance = edit_distance(lower, candidate); distance < least) {
      least = distance;
      best = candidate;
    }
  }
  return best;
}

}  // namespace gpuadmit
