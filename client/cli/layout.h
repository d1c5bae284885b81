// Text for a terminal: tables, and lines cut to a width.
#pragma once

#include <string>
#include <vector>

namespace gpuadmit::cli {

// Makes the text printable, and ends it with "..." if it is wider than `columns`.
std::string fit(std::string_view text, std::size_t columns);
// Breaks the text at spaces into lines that each begin with `indent`.
std::string wrap(std::string_view text, std::string_view indent, std::size_t columns);

// The first row is the heading. A heading that starts with > aligns its column to the right.
std::string table(const std::vector<std::vector<std::string>>& rows);

}  // namespace gpuadmit::cli
