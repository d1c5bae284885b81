"""Keeps threads from starting while the interpreter shuts down.

CPython frees the state of a thread that has not run yet, and before 3.11.6 that thread then crashes
the process (gh-108987). Only a daemon thread can be starting another at that moment.
"""

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Iterator

# By pid, since a forked child does not have its parent's threads.
_starts: dict[object, int] = {}
_exiting: set[int] = set()


@contextlib.contextmanager
def starting_thread() -> Iterator[None]:
    """For code that may start a thread. The shutdown waits for it, or it waits for ever."""
    start, process = object(), os.getpid()
    _starts[start] = process
    if process in _exiting and threading.current_thread() is not threading.main_thread():
        del _starts[start]
        threading.Event().wait()
    try:
        yield
    finally:
        del _starts[start]


class _LastAtExit:
    """atexit drops its handlers' arguments once all have run, and any of them may use a grant."""

    def __init__(self) -> None:
        self._process = os.getpid()

    def __del__(self) -> None:
        if self._process == os.getpid():
            _exiting.add(self._process)
            while self._process in _starts.values():
                time.sleep(0.001)


def end_starts_at_exit() -> None:
    atexit.register(id, _LastAtExit())
