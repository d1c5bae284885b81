#include "client/cli/layout.h"

#include <algorithm>
#include <utility>

#include "core/base/text.h"

namespace gpuadmit::cli {
namespace {

// Of the character that starts with this byte. Those from U+3000 on count as wide, which is true
// of nearly all; a static program has no locale to ask.
std::size_t columns_of(char letter) {
  const auto byte = static_cast<unsigned char>(letter);
  if ((byte & 0xc0U) == 0x80) {
    return 0;
  }
  return byte >= 0xe3 ? 2 : 1;
}

std::size_t width_of(std::string_view text) {
  std::size_t width = 0;
  for (const char letter : text) {
    width += columns_of(letter);
  }
  return width;
}

}  // namespace

std::string fit(std::string_view text, std::size_t columns) {
  std::string shown = printable(text);
  if (width_of(shown) <= columns) {
    return shown;
  }
  std::size_t end = 0;
  for (std::size_t width = 3; (width += columns_of(shown[end])) <= columns;) {
    ++end;
  }
  return shown.substr(0, end) + "...";
}

std::string wrap(std::string_view text, std::string_view indent, std::size_t columns) {
  std::string lines;
  std::string line;
  for (const std::string_view raw : split(text, " ")) {
    const std::string word = fit(raw, columns - indent.size());
    if (!line.empty() && width_of(line) + 1 + width_of(word) > columns) {
      lines += std::exchange(line, {}) + "\n";
    }
    line += cat(line.empty() ? indent : " ", word);
  }
  return line.empty() ? lines : lines + line + "\n";
}

std::string table(const std::vector<std::vector<std::string>>& rows) {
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
    for (std::size_t column = 0; column < widths.size(); ++column) {
      const std::string shown = cell(row, column);
      const std::string padding(widths[column] - width_of(shown), ' ');
      text += cat(heading[column].starts_with('>') ? padding + shown : shown + padding, "  ");
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

}  // namespace gpuadmit::cli
