"""Reservations inside a grant, for admitting each inference request against its KV cache."""

import collections
import os
import threading
import weakref
from typing import NoReturn


class Budget:
    """The bytes of a grant that are not reserved."""

    def __init__(self, count: int) -> None:
        self.closed = False
        self._left = count
        self._returned: collections.deque[int] = collections.deque()
        self._lock = threading.Lock()
        _budgets.add(self)

    def take(self, count: int) -> bool:
        with self._lock:
            while self._returned:
                self._left += self._returned.popleft()
            if self.closed or count > self._left:
                return False
            self._left -= count
            return True

    def give(self, count: int) -> None:
        # No lock: the garbage collector can drop a reservation while its thread is in take().
        self._returned.append(count)


_budgets: weakref.WeakSet[Budget] = weakref.WeakSet()


def _replace_locks() -> None:
    """A thread that held one does not exist in a forked child."""
    for budget in _budgets:
        budget._lock = threading.Lock()


os.register_at_fork(after_in_child=_replace_locks)


class Reservation:
    """Gives its bytes back on release(), at the end of a `with`, or when it is dropped."""

    __slots__ = ("_budget", "_bytes")

    def __init__(self, budget: Budget, count: int) -> None:
        self._bytes = count
        # Popping is atomic, so of two threads that release it only one gives the bytes back.
        self._budget = [budget]

    @property
    def bytes(self) -> int:
        return self._bytes

    def release(self) -> None:
        try:
            budget = self._budget.pop()
        except IndexError:
            return
        budget.give(self._bytes)

    __del__ = release

    def __enter__(self) -> "Reservation":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a reservation cannot be copied or pickled")

    def __repr__(self) -> str:
        return f"<gpuadmit.Reservation of {self._bytes} bytes>"
