// The loopback ports on which engines listen.
#pragma once

#include <cstdint>

#include "core/base/result.h"

namespace gpuadmit::serve {

// One that nothing listens on now. It is below the range that the kernel gives to clients.
Result<std::uint16_t> choose_port();
bool is_listened_on(const char* address, std::uint32_t port);

}  // namespace gpuadmit::serve
