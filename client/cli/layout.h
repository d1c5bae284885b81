// Text for a terminal: tables, and lines cut to a width.
#pragma once

#include <string>
#include <vector>

#include "gpuadmit/v1/devices.pb.h"

namespace gpuadmit::cli {

// Makes the text printable, and ends it with "..." if it is wider than `columns`.
std::string fit(std::string_view text, std::size_t columns);
// Breaks the text at spaces into lines that each begin with `indent`.
std::string wrap(std::string_view text, std::string_view indent, std::size_t columns);

// The first row is the heading. A heading that starts with > aligns its column to the right.
std::string table(const std::vector<std::vector<std::string>>& rows);

// "0,1"
std::string ordinals_of(const v1::Grant& grant);
// "GPU 0 is DRAINING, generation 2: drained by an admin"
std::string state_of(const v1::DeviceStatus& device);
// "20.0 GiB", "10.0 GiB..20.0 GiB" or "2 x 20.0 GiB"
std::string size_of(const v1::Waiter& waiter);

}  // namespace gpuadmit::cli
