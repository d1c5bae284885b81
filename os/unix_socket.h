// Unix sockets.
#pragma once

#include <sys/socket.h>

#include <array>
#include <string>

#include "os/files.h"

namespace gpuadmit::os {

Status check_socket_path(const std::string& path);
// Both descriptors are non-blocking.
Result<Fd> connect_to(const std::string& path);
Result<Fd> listen_on(const std::string& path);
// Binds a name that no file has, which is free again once the descriptor is closed.
Result<Fd> listen_on_abstract(const std::string& name);
// A path that starts with @ is such a name. It fails rather than wait.
Status send_datagram(const std::string& path, std::string_view data);

// Whether the socket file is one on which nobody listens any more.
bool is_stale_socket(const std::string& path);

// Two connected, blocking sockets.
Result<std::array<Fd, 2>> socket_pair(int type = SOCK_STREAM);

// Who connected, by the kernel's word.
Result<ucred> peer_of(int socket);

}  // namespace gpuadmit::os
