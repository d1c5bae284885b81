"""Processes that a test starts, talks to and waits for."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import time
from pathlib import Path

PATIENCE_S = 30


def eventually(condition, timeout=PATIENCE_S):
    """Waits until `condition()` is true, and returns that value."""
    deadline = time.monotonic() + timeout
    pause = 0.005
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still {value!r} after {timeout} s"
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def children_of(pid):
    """Those that its main thread has started."""
    return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def pids_with(variable):
    """The processes that were started with this NAME=VALUE."""

    def has_it(folder):
        try:
            return variable.encode() in (folder / "environ").read_bytes().split(b"\0")
        except OSError:
            return False

    return [int(folder.name) for folder in Path("/proc").glob("[0-9]*") if has_it(folder)]


class Process(subprocess.Popen):
    """A process with pipes, in a session of its own so that `end` finds its descendants."""

    def __init__(self, command, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        words = [str(word) for word in command]
        super().__init__(words, bufsize=0, start_new_session=True, **(pipes | options))

    def tell(self, line):
        self.stdin.write(f"{line}\n".encode())

    def line(self, stream=None, timeout=PATIENCE_S):
        """The next line of stdout, or of `stream`."""
        stream = stream or self.stdout
        assert select.select([stream], [], [], timeout)[0], f"{self.args} is silent"
        line = stream.readline()
        assert line, f"{self.args} ended: {self.finish()}"
        return line.decode().rstrip("\n")

    def ask(self, line):
        self.tell(line)
        return self.line()

    def finish(self, timeout=PATIENCE_S):
        """Waits for its exit, and returns its status and the rest of its output."""
        out, err = (
            data and data.decode(errors="replace") for data in self.communicate(b"", timeout)
        )
        return subprocess.CompletedProcess(self.args, self.returncode, out or "", err or "")

    def die(self):
        """SIGKILL for this process alone."""
        self.kill()
        self.wait()

    def end(self):
        """SIGKILL for its whole process group."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.wait()
        for pipe in (self.stdin, self.stdout, self.stderr):
            if pipe:
                pipe.close()
