// The one thread on which `serve` does all its I/O, and its clock.
#pragma once

#include <utility>  // Boost 1.74 uses std::exchange without it

// clang-format off
#include <boost/asio/io_context.hpp>
// clang-format on

#include "core/base/time.h"

namespace gpuadmit::serve {

namespace asio = boost::asio;
using boost::system::error_code;

inline core::Instant now() { return std::chrono::steady_clock::now(); }

}  // namespace gpuadmit::serve
