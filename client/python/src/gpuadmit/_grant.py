"""A grant, and the threads that renew and watch it."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from gpuadmit import _torch
from gpuadmit._api import Message, ending_of, grant_of, value_of
from gpuadmit._connection import ANSWER_LIMIT_S, Connection, check_not_forked
from gpuadmit._errors import Error, FailedPrecondition, NoDaemon, Refused, ending_from
from gpuadmit._reservation import Budget, Reservation
from gpuadmit._threads import Stop, in_background
from gpuadmit._units import Size, parse_request_size, parse_size
from gpuadmit._values import Ending, GrantDevice

# Leaving a `with` may not block for as long as a call may.
_EXIT_PATIENCE_S = 1.0


def _call_back(callback: Callable[[Ending], object], why: Ending) -> None:
    try:
        callback(why)
    except Exception:
        logging.getLogger("gpuadmit").exception("a revocation callback failed")


class Holding:
    """What both forms of a grant share. Its methods may be called from any thread."""

    def __init__(self, connection: Connection, grant: Message) -> None:
        self.id: str = grant.id
        self.bytes: int = grant.bytes
        self.devices = tuple(value_of(GrantDevice, device) for device in grant.devices)
        self.budget = Budget(grant.bytes)
        self.revocation: Ending | None = None
        self.torch_indexes: list[int] = []
        self._connection = connection
        self._process = os.getpid()
        self._released = False
        self._stop = Stop()
        self._resizing = threading.Lock()
        # For the callbacks and the ending. A signal handler may release while its thread holds it.
        self._lock = threading.RLock()
        self._callbacks: list[Callable[[Ending], object]] = []
        if grant.ttl_ms:
            in_background(lambda: self._revoke(connection.keep_renewing(grant, self._stop)))

    def resize(self, size: Size) -> None:
        check_not_forked()
        count = parse_request_size(size)
        with self._resizing:
            before = self.bytes
            # What a shrink gives up is taken first, so that no reservation gets it meanwhile.
            given_up = max(before - count, 0)
            if not self.budget.take(given_up):
                if not self.budget.closed:
                    raise FailedPrecondition(f"more than {count} bytes of the grant are reserved")
                why = self.revocation or Ending("RELEASED", "it was released")
                raise Refused(f"grant {self.id} has ended: {why}", "GRANT_ENDED", ending=why)
            # A shrink that got no answer may have happened, so its bytes are not used again.
            after = min(before, count)
            try:
                self._change("Resize", bytes=count)
                after = count
            except Error as error:
                after = after if isinstance(error, NoDaemon) else before
                raise
            finally:
                self.bytes = after
                self.budget.give(after - before + given_up)
                _torch.cap(self.torch_indexes, after)

    def mark_ready(self) -> None:
        self._change("MarkReady")

    def _change(self, name: str, **fields: Any) -> None:
        try:
            grant_of(self._connection.call(name, grant_id=self.id, **fields))
        except Refused as refused:
            if refused.reason == "GRANT_ENDED":
                self._revoke(ending_from(refused))
            raise

    def on_revoked(self, callback: Callable[[Ending], object]) -> None:
        check_not_forked()
        with self._lock:
            if (why := self.revocation) is not None:
                in_background(lambda: _call_back(callback, why))
            elif not self.budget.closed:
                self._callbacks.append(callback)
                if len(self._callbacks) == 1:
                    in_background(self._watch)

    def _watch(self) -> None:
        try:
            why = ending_of(self._connection.watch(self.id, self._stop, lambda _: False))
        except Error as error:
            why = ending_from(error)
        self._revoke(why)

    def _revoke(self, why: Ending) -> None:
        with self._lock:
            if self.budget.closed:
                return
            self.revocation = why
            self.budget.closed = True
            callbacks, self._callbacks = self._callbacks, []
        self._stop.request()

        def call_all() -> None:
            for callback in callbacks:
                _call_back(callback, why)

        if callbacks:
            in_background(call_all)

    def release(self, patience_s: float | None = None) -> None:
        if self._released or self._process != os.getpid():
            return
        with self._lock:
            self.budget.closed = True
            self._callbacks = []
        self._stop.request()
        try:
            limit_s = patience_s or ANSWER_LIMIT_S
            self._connection.call("Release", None, patience_s, limit_s, grant_id=self.id)
        except BaseException:
            self._connection.release_eventually(grant_id=self.id)
            raise
        self._released = True

    def leave(self) -> None:
        """Releases without raising, which would hide what the block itself raised."""
        with contextlib.suppress(Error):
            self.release(_EXIT_PATIENCE_S)


class LocalGrant:
    """What a grant does without a call to the daemon, and so alike with and without asyncio."""

    def __init__(self, holding: Holding) -> None:
        self._holding = holding

    @property
    def id(self) -> str:
        return self._holding.id

    @property
    def bytes(self) -> int:
        """On each device."""
        return self._holding.bytes

    @property
    def devices(self) -> tuple[GrantDevice, ...]:
        return self._holding.devices

    def try_reserve(self, size: Size) -> Reservation | None:
        """Sets aside part of `bytes`, from any thread and with no call to the daemon.

        None if that much is not left, or the grant is known to have ended.
        """
        count = size if type(size) is int and size >= 0 else parse_size(size)
        budget = self._holding.budget
        return Reservation(budget, count) if budget.take(count) else None

    def limit_torch(self) -> None:
        """Selects the granted GPUs and caps PyTorch's allocator, now and after each resize.

        Call it before anything else uses CUDA: then those GPUs are all that the process sees.
        """
        self._holding.torch_indexes = _torch.select(self.devices)
        _torch.cap(self._holding.torch_indexes, self.bytes)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a grant cannot be copied or pickled; pass its id, bytes or devices")

    def __repr__(self) -> str:
        ordinals = ",".join(str(device.device_ordinal) for device in self.devices)
        return f"<gpuadmit grant {self.id}: {self.bytes} bytes on GPU {ordinals}>"


class Grant(LocalGrant):
    """Lasts until release(), the end of a `with`, or the exit of its process.

    Dropping the object ends nothing, since the memory is still in use. Nor does a forked child.
    """

    def resize(self, size: Size) -> None:
        """Free the memory before shrinking, and allocate it only after growing.

        Growing never waits. It fails rather than shrink below what is reserved.
        """
        self._holding.resize(size)

    def mark_ready(self) -> None:
        """Lets the next grant through the start gate."""
        self._holding.mark_ready()

    def on_revoked(self, callback: Callable[[Ending], object]) -> None:
        """Calls back once, on a thread of the package's, with why the grant has ended.

        A release through this object does not count.
        """
        self._holding.on_revoked(callback)

    def release(self) -> None:
        """If this raises NoDaemon, the release is still made once the daemon is back."""
        self._holding.release()

    def __enter__(self) -> "Grant":
        return self

    def __exit__(self, *exception: object) -> None:
        self._holding.leave()
