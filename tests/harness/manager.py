"""systemd's side of socket activation and of sd_notify."""

import contextlib
import socket
import time

from harness.processes import PATIENCE_S

# LISTEN_PID must be the daemon's own pid, and the socket its descriptor 3.
ACTIVATE = 'export LISTEN_PID=$$ LISTEN_FDS=1; exec "$@" 3<&0 </dev/null'


class Manager:
    def __init__(self, host):
        self.host = host
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(str(host.socket))
        self.listener.listen()
        self.inbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.inbox.bind(str(host.folder / "notify"))

    def launch(self, env=None, **options):
        """Starts the daemon, and does not wait for it."""
        self.unread()
        env = {"NOTIFY_SOCKET": self.inbox.getsockname()} | (env or {})
        command = ("sh", "-c", ACTIVATE, "sh", *self.host.daemon_command())
        with self.host.log_file.open("ab") as log:
            options = {"stdin": self.listener, "stderr": log} | options
            self.host.daemon = self.host.spawn(*command, env=env, **options)

    def start(self, **options):
        self.launch(**options)
        self.expect("READY=1")

    def expect(self, text, timeout=PATIENCE_S):
        """The next message that has `text` in it. TimeoutError after a silence of `timeout`."""
        self.inbox.settimeout(timeout)
        deadline = time.monotonic() + PATIENCE_S
        while text not in (message := self.inbox.recv(4096).decode()):
            assert time.monotonic() < deadline, message
        return message

    def unread(self):
        messages = []
        self.inbox.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            while True:
                messages.append(self.inbox.recv(4096).decode())
        return messages

    def close(self):
        self.listener.close()
        self.inbox.close()
