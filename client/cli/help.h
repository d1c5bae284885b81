// The pages of --help. CLI11's own are wider than a terminal, and differ between its versions.
#pragma once

#include <CLI/CLI.hpp>
#include <string>

namespace gpuadmit::cli {

// Of the program, or of one of its commands. packaging/completion.bash reads it.
std::string help_page(const CLI::App& app);
// The program's page, and then each command's own options. help2man makes the man page from it.
std::string all_help_pages(const CLI::App& program);

}  // namespace gpuadmit::cli
