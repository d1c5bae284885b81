"""Commands to put under `gpuadmit run`: stand-in engines, their health routes, and a terminal."""

import http.server
import json
import os
import select
import socket
import sys
import threading
from pathlib import Path

from harness.processes import eventually

# Prints its arguments once it runs, and goes on until its input ends.
ENGINE = '#!/bin/sh\necho "started $*"\nexec cat\n'

# Prints its pid, and then the name of each signal that it gets. Unlike a handler, the wake-up
# descriptor does not merge two that come close together.
LISTENER = """
import os, signal
reader, writer = os.pipe()
os.set_blocking(writer, False)
signal.set_wakeup_fd(writer)
for name in "HUP INT QUIT TERM USR1 USR2 ALRM ABRT WINCH".split():
    signal.signal(signal.Signals["SIG" + name], lambda *_: None)
print(os.getpid(), flush=True)
while True:
    print(signal.Signals(os.read(reader, 1)[0]).name, flush=True)
"""


def run(host, *words, mem="1GiB", **options):
    """Starts `gpuadmit run --mem MEM WORDS...`."""
    return host.spawn("gpuadmit", "run", "--mem", mem, *words, **options)


def dry_run(host, *words, mem="8GiB", **options):
    return host.json("run", "--dry-run", "--mem", mem, *words, **options)


def refused(host, *words, mem="8GiB", **options):
    """The message of a `gpuadmit run` that must fail by itself and leave no grant."""
    before = host.grant_ids()
    done = host.cli("run", "--mem", mem, *words, status=125, **options)
    assert done.stdout == ""
    assert host.grant_ids() == before
    return done.stderr


def refusal_of_run(host, *words, mem="8GiB", **options):
    return host.json("run", "--mem", mem, *words, status=125, **options)["refusal"]


def granted(process):
    """The grant that a command with --json ends with."""
    done = process.finish()
    assert done.returncode == 0, done
    return json.loads(done.stdout)["grant"]


def names(message, *parts):
    """Whether a message has each of these names and figures, in whatever words."""
    return all(str(part) in message for part in parts)


def program(host, name, text=ENGINE):
    path = host.write(f"bin/{name}", text)
    path.chmod(0o755)
    return path


def listener(host):
    return [sys.executable, "-IS", host.write("listener.py", LISTENER)]


def state_of(pid):
    """The letter that ps would show, or None for a process that has exited."""
    try:
        letter = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return None
    return None if letter == "Z" else letter


def is_silent(process, for_seconds=0):
    return not select.select([process.stdout], [], [], for_seconds)[0]


class Health(http.server.HTTPServer):
    """A health route on a loopback port. It answers `status`, and notes the paths asked for."""

    def __init__(self, address="127.0.0.1", status=503):
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self.status = status
        self.paths = []
        super().__init__((address, 0), self.Handler)
        self.port = self.server_address[1]

    def server_bind(self):
        # HTTPServer's own would look the address up.
        self.socket.bind(self.server_address)
        self.server_address = self.socket.getsockname()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,)).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.paths.append(self.path)
            self.send_response(self.server.status)
            self.send_header("Content-Length", "2")
            self.end_headers()
            self.wfile.write(b"{}")

        def log_message(self, *_):
            pass


class Terminal:
    """A command that leads a session on a terminal of its own."""

    def __init__(self, host, *command):
        self.fd, other_end = os.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), other_end)
        env = {"PS1": "$ ", "TERM": "dumb", "HISTFILE": ""}
        # A session's leader takes the first terminal that it opens.
        take = f'exec "$@" <>{os.ttyname(other_end)}'
        self.process = host.spawn("sh", "-c", take, "sh", *command, env=env, **streams)
        self.other_end = other_end
        self.unread = ""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        print(repr(self.unread))
        self.hang_up()

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def expect(self, text):
        """Waits until the text is shown, and returns what came before it."""

        def is_shown():
            while select.select([self.fd], [], [], 0)[0]:
                self.unread += os.read(self.fd, 4096).decode()
            return text in self.unread

        eventually(is_shown)
        before, _, self.unread = self.unread.partition(text)
        return before

    def hang_up(self):
        if self.fd is not None:
            os.close(self.fd)
            os.close(self.other_end)
        self.fd = None
