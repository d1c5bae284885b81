// Text for a terminal: tables, and lines cut to a width.
#pragma once

#include <string>
#include <vector>

namespace gpuadmit::cli {

inline constexpr std::size_t kColumns = 80;

// Those of stdout if it is a wider terminal, and otherwise kColumns.
std::size_t terminal_columns();
// Makes the text printable, and ends it with "..." if it is wider than `columns`.
std::string fit(std::string_view text, std::size_t columns = kColumns);
// Makes the text printable, and breaks it into lines that each begin with `indent`.
std::string wrap(std::string_view text, std::string_view indent);
// The same from `column` on, with `tag` before the first line. That is ASCII, and ends before
// there.
std::string wrap_beside(std::string_view tag, std::string_view text, std::size_t column);

// The first row is the heading. A heading that starts with > aligns its column to the right. Cells
// that would end beyond `columns` go on a line of their own.
std::string table(const std::vector<std::vector<std::string>>& rows, std::size_t columns);
// Empty without items. It shows at most `most`. An item may have further lines, which are indented.
std::string titled_list(const char* title, const std::vector<std::string>& items, std::size_t most);

}  // namespace gpuadmit::cli
