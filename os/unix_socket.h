// Unix stream sockets by path.
#pragma once

#include <string>

#include "os/files.h"

namespace gpuadmit::os {

Status check_socket_path(const std::string& path);
// Both descriptors are non-blocking.
Result<Fd> connect_to(const std::string& path);
Result<Fd> listen_on(const std::string& path);

}  // namespace gpuadmit::os
