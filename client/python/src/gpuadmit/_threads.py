"""Work on other threads, and stopping it."""

import contextlib
import threading
from collections.abc import Callable, Iterator


class Stopped(Exception):
    """Unwinds work that was told to stop. No caller of the package sees it."""


class Stop:
    """Tells work on another thread to end."""

    def __init__(self) -> None:
        self._event = threading.Event()
        self._hooks: list[Callable[[], object]] = []

    def request(self) -> None:
        self._event.set()
        for hook in self._hooks.copy():
            hook()

    def sleep(self, seconds: float) -> None:
        if self._event.wait(seconds):
            raise Stopped

    def check(self) -> None:
        if self._event.is_set():
            raise Stopped

    @contextlib.contextmanager
    def calling(self, hook: Callable[[], object]) -> Iterator[None]:
        """Calls `hook` when the block ends, and sooner on a request. Twice must be harmless."""
        self._hooks.append(hook)
        try:
            self.check()
            yield
        finally:
            self._hooks.remove(hook)
            hook()


def in_background(work: Callable[[], object]) -> None:
    """Runs `work` on a thread of its own, which does not keep the program from exiting."""

    def run() -> None:
        with contextlib.suppress(Stopped):
            work()

    threading.Thread(target=run, name="gpuadmit", daemon=True).start()
