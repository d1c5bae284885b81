// What gRPC and its libraries must be kept from doing in a daemon.
#pragma once

#include <stop_token>

namespace gpuadmit::daemon {

// Call it before the server is built.
void tame_libraries();
// Runs until it is stopped.
void keep_awake(const std::stop_token& stop);

}  // namespace gpuadmit::daemon
