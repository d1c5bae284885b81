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
import re
import select
import socket
import sys
import threading

from harness.api import methods
from harness.paths import BUILD, ROOT

WORKERS = {
    "cpp": [BUILD / "tests/client/client-worker"],
    "python": [sys.executable, ROOT / "tests/client/worker.py"],
}


def _name_of_reason(message, number):
    types = methods()["Acquire"].output_type.fields_by_name["refusal"].message_type.file
    return types.message_types_by_name[message].enum_types[0].values_by_number[int(number)].name


def grant_id(answer):
    assert answer.startswith("ok "), answer
    return answer.split()[1]


def kind_of(answer):
    """Either "ok" or the kind of the error."""
    return answer.partition(" ")[0]


def refusal_in(answer):
    """The name of its reason, and whether waiting can help."""
    found = re.fullmatch(r"Refused .*\|reason=(\d+) (can|cannot)_wait.*", answer)
    assert found, answer
    return _name_of_reason("Refusal", found[1]), found[2] == "can"


def ending_in(line):
    """The name of the reason in a line "revoked ..."."""
    word, number, *_ = line.split()
    assert word == "revoked", line
    return _name_of_reason("Ending", number)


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
