"""The recall that stands on a grant, and who is told of a new one."""

import threading
import time
from collections.abc import Callable

from gpuadmit._api import Message, field
from gpuadmit._background import call_back
from gpuadmit._values import Recall, RecallCause


class Recalls:
    """Its methods may be called from any thread."""

    def __init__(self) -> None:
        self.standing: Recall | None = None
        self._count = 0
        self._closed = False
        self._callbacks: list[Callable[[Recall], object]] = []
        # A signal handler may release while its thread holds it.
        self._lock = threading.RLock()

    def note(self, grant: Message) -> None:
        """The watch and the answers overtake each other, and the count tells which is newer."""
        with self._lock:
            if self._closed or grant.recall_count < self._count:
                return
            is_new, self._count = grant.recall_count > self._count, grant.recall_count
            if not grant.HasField("recall"):
                self.standing = None
                return
            if not is_new:
                return
            asked = grant.recall
            deadline = time.monotonic() + asked.deadline_in_ms / 1000
            cause: RecallCause = field(asked, "cause") if asked.cause else "WAITER"
            waiter = field(asked, "waiter")
            recall = Recall(asked.keep_bytes, deadline, waiter, asked.preempts, cause)
            self.standing, callbacks = recall, list(self._callbacks)
        call_back(callbacks, recall)

    def add_callback(self, callback: Callable[[Recall], object]) -> None:
        with self._lock:
            if not self._closed:
                self._callbacks.append(callback)
            standing = self.standing
        if standing:
            call_back([callback], standing)

    def close(self) -> None:
        with self._lock:
            self._closed, self.standing, self._callbacks = True, None, []
