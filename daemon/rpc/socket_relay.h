// Gives a connection a name that gRPC reports as its peer. A client's socket has none, so gRPC
// gets one end of a socket pair whose other end is named, and this copies the bytes both ways.
#pragma once

#include <string>

#include "daemon/base/loop.h"

namespace gpuadmit::daemon {

// Puts the end for gRPC in the place of `socket`, under the same number. The relay runs on `loop`
// until either side closes or the result is destroyed, with two descriptors from `lowest_number`
// up. It is null if it could not be made. `name` is an abstract address.
std::unique_ptr<Loop::Watch> insert_relay(Loop& loop, const os::Fd& socket, const std::string& name,
                                          int lowest_number);

}  // namespace gpuadmit::daemon
