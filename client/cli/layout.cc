#include "client/cli/layout.h"

#include <sys/ioctl.h>
#include <unistd.h>
#include <utf8cpp/utf8.h>

#include <algorithm>
#include <utility>

#include "core/base/text.h"

namespace gpuadmit::cli {
namespace {

// Characters from U+3000 on count as wide, which is true of nearly all. A static program has no
// locale to ask.
std::size_t width_of(std::string_view text) {
  std::size_t width = 0;
  for (auto next = text.begin(); next != text.end();) {
    width += utf8::unchecked::next(next) >= 0x3000 ? 2 : 1;
  }
  return width;
}

// The longest start of valid UTF-8 text that fits.
std::string_view start_of(std::string_view text, std::size_t columns) {
  auto end = text.begin();
  while (end != text.end() && width_of({text.begin(), end}) <= columns) {
    utf8::unchecked::next(end);
  }
  if (width_of({text.begin(), end}) > columns) {
    utf8::unchecked::prior(end);
  }
  return {text.begin(), end};
}

}  // namespace

std::size_t terminal_columns() {
  winsize size{};
  return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 ? std::max<std::size_t>(kColumns, size.ws_col)
                                                      : kColumns;
}

std::string fit(std::string_view text, std::size_t columns) {
  const std::string shown = printable(text);
  return width_of(shown) <= columns ? shown : cat(start_of(shown, columns - 3), "...");
}

std::string wrap(std::string_view text, std::string_view indent) {
  const std::string shown = printable(text);
  std::string lines;
  for (std::string_view rest = trim(shown); !rest.empty();) {
    std::size_t end = start_of(rest, kColumns - indent.size()).size();
    end = end == rest.size() ? end : std::min(end, rest.rfind(' ', end));
    lines += cat(indent, trim(rest.substr(0, end)), "\n");
    rest = trim(rest.substr(end));
  }
  return lines;
}

std::string wrap_beside(std::string_view tag, std::string_view text, std::size_t column) {
  return wrap(text, std::string(column, ' ')).replace(0, tag.size(), tag);
}

std::string table(const std::vector<std::vector<std::string>>& rows, std::size_t columns) {
  const std::vector<std::string>& heading = rows.front();
  const auto cell = [&](const std::vector<std::string>& row, std::size_t column) {
    return printable(&row == &heading && row[column].starts_with('>') ? row[column].substr(1)
                                                                      : row[column]);
  };
  std::vector<std::size_t> widths(heading.size());
  for (const auto& row : rows) {
    for (std::size_t column = 0; column < widths.size(); ++column) {
      widths[column] = std::max(widths[column], width_of(cell(row, column)));
    }
  }
  std::string text;
  for (const auto& row : rows) {
    std::string line;
    std::string overflow;
    for (std::size_t column = 0; column < widths.size(); ++column) {
      const std::string shown = cell(row, column);
      const std::string padding(widths[column] - width_of(shown), ' ');
      const bool to_right = heading[column].starts_with('>');
      if (!overflow.empty() || width_of(line + shown) + (to_right ? padding.size() : 0) > columns) {
        overflow += shown + "  ";
      } else {
        line += cat(to_right ? padding + shown : shown + padding, "  ");
      }
    }
    text += cat(line.substr(0, line.find_last_not_of(' ') + 1), "\n", wrap(overflow, "      "));
  }
  return text;
}

std::string titled_list(const char* title, const std::vector<std::string>& items,
                        std::size_t most) {
  std::string text = items.empty() ? "" : cat(title, "\n");
  const std::size_t shown = items.size() > most ? most - 1 : items.size();
  for (std::size_t i = 0; i < shown; ++i) {
    const char* indent = "  ";
    for (const std::string_view line : split(items[i], "\n")) {
      text += fit(cat(std::exchange(indent, "      "), line)) + "\n";
    }
  }
  return shown == items.size()
             ? text
             : cat(text, "  and ", items.size() - shown, " more; see `gpuadmit grants`\n");
}

}  // namespace gpuadmit::cli
