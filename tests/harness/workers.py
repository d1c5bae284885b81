"""Programs that use the client libraries, and a link that loses the daemon's replies.

A worker answers each line with "ok ...", or with the kind of its error and the message:

    acquire SIZE [OPTION=VALUE]...      ok ID BYTES UUID/ORDINAL/LANE/VISIBLE...
    status                              ok AVAILABLE
    release | resize SIZE [WAIT] | ready | bytes
    idle KEEP [can_stop] | busy
    recall                              ok KEEP, or "none"
    listen [obeying]                    later, "recalled KEEP NAME preempts|asks MINUTES" on stderr
    drop                                leaves the grant's scope
    watch [releasing]                   later, "revoked REASON MESSAGE" on stderr
    reserve SIZE | unreserve            "none" if it does not fit
    hammer                              ok MOST, the thirds of the grant that threads held at once
    race ROUNDS                         ok CANCELLED, of that many requests
    fork LINE                           the child's answer, and then "exited STATUS"
    move | parse size|duration TEXT     in C++ only

SIGINT cancels an acquire, or a resize that waits.
"""

import contextlib
import select
import socket
import sys
import threading

from harness.paths import BUILD, ROOT

WORKERS = {
    "cpp": [BUILD / "tests/client/client-worker"],
    "python": [sys.executable, ROOT / "tests/client/worker.py"],
}


class LossyLink:
    """A socket that leads to the daemon's. While `deaf`, nothing comes back on its connection."""

    def __init__(self, host):
        self.path = host.folder / "link"
        self.deaf = False
        self._target = str(host.socket)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(self.path))
        self._listener.listen()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=[client], daemon=True).start()

    def _relay(self, client):
        with client, socket.socket(socket.AF_UNIX) as daemon, contextlib.suppress(OSError):
            daemon.connect(self._target)
            while True:
                source = select.select([client, daemon], [], [])[0][0]
                if not (data := source.recv(65536)):
                    break
                if source is client:
                    daemon.sendall(data)
                elif not self.deaf:
                    client.sendall(data)
            if source is daemon:
                self.deaf = False
