"""Where the daemon's socket is, by the rules of os/paths.h."""

import errno
import os
import socket

DEFAULT_SOCKET = "/run/gpuadmit/gpuadmit.sock"


def _has_system_daemon() -> bool:
    """A datagram socket tells a stale socket from a live one without starting the service."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        is_stale = probe.connect_ex(DEFAULT_SOCKET) == errno.ECONNREFUSED
    return os.path.exists(DEFAULT_SOCKET) and not is_stale


def find_socket(given: str | os.PathLike[str] | None) -> str:
    if named := given or os.environ.get("GPUADMIT_SOCKET"):
        return os.path.abspath(named)
    runtime = os.environ.get("XDG_RUNTIME_DIR", "")
    folder = runtime if os.path.isabs(runtime) else f"/run/user/{os.geteuid()}"
    own = os.path.join(folder, "gpuadmit/gpuadmit.sock")
    return own if os.path.exists(own) and not _has_system_daemon() else DEFAULT_SOCKET
