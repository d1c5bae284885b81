// The two kinds of child in which the daemon's own binary talks to the driver.
#pragma once

#include <string_view>

namespace gpuadmit::probe {

// Long-lived: holds NVML open, and samples on command.
inline constexpr std::string_view kNvmlChild = "--probe-nvml";
// Short-lived: reports what CUDA sees, and exits.
inline constexpr std::string_view kCudaChild = "--probe-cuda";

// Exits when the daemon closes the socket or dies, whatever the driver is doing.
[[noreturn]] void run_child(std::string_view kind);

}  // namespace gpuadmit::probe
