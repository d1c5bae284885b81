"""A grant, and the background tasks that renew and watch it."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NoReturn

from gpuadmit import _torch
from gpuadmit._api import Message, ending_of, grant_of, value_of
from gpuadmit._background import in_background, on_new_thread, run_blocking, sleep
from gpuadmit._connection import ANSWER_LIMIT_S, Connection, check_not_forked
from gpuadmit._errors import Error, FailedPrecondition, NoDaemon, Refused, ending_from
from gpuadmit._reservation import Budget, Reservation
from gpuadmit._units import Size, parse_request_size, parse_size
from gpuadmit._values import Ending, GrantDevice

# Leaving a `with` may not block for as long as a call may.
_EXIT_LIMIT_S = 1.0
# Of this process, including those whose objects were dropped without a release.
live_grant_ids: set[str] = set()


def _call_back(callbacks: list[Callable[[Ending], object]], why: Ending) -> None:
    for callback in callbacks:
        try:
            callback(why)
        except Exception:
            logging.getLogger("gpuadmit").exception("a revocation callback failed")


class GrantState:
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
        self._tasks: list[Future[None]] = []
        self._resizing = threading.Lock()
        # For the callbacks and the ending. A signal handler may release while its thread holds it.
        self._lock = threading.RLock()
        self._callbacks: list[Callable[[Ending], object]] = []
        live_grant_ids.add(self.id)
        if grant.ttl_ms:
            self._tasks.append(in_background(self._renew(grant)))

    async def _renew(self, grant: Message) -> None:
        self._revoke(await self._connection.keep_renewing(grant))

    async def resize(self, size: Size) -> None:
        check_not_forked()
        count = parse_request_size(size)
        # Blocking on the lock would stop the event loop on which its owner may be waiting.
        while not self._resizing.acquire(blocking=False):
            await sleep(0.002)
        try:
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
                await self.change("Resize", bytes=count)
                after = count
            except Error as error:
                after = after if isinstance(error, NoDaemon) else before
                raise
            finally:
                self.bytes = after
                self.budget.give(after - before + given_up)
                _torch.cap(self.torch_indexes, after)
        finally:
            self._resizing.release()

    async def change(self, name: str, **fields: Any) -> None:
        try:
            grant_of(await self._connection.call(name, grant_id=self.id, **fields))
        except Refused as refused:
            if refused.reason == "GRANT_ENDED":
                self._revoke(ending_from(refused))
            raise

    def on_revoked(self, callback: Callable[[Ending], object]) -> None:
        check_not_forked()
        with self._lock:
            if (why := self.revocation) is not None:
                on_new_thread(lambda: _call_back([callback], why))
            elif not self.budget.closed:
                self._callbacks.append(callback)
                if len(self._callbacks) == 1:
                    self._tasks.append(in_background(self._watch()))

    async def _watch(self) -> None:
        try:
            why = ending_of(await self._connection.watch(self.id, lambda _: False))
        except Error as error:
            why = ending_from(error)
        self._revoke(why)

    def _revoke(self, why: Ending) -> None:
        with self._lock:
            if self.budget.closed:
                return
            self.revocation = why
            if callbacks := self._close():
                on_new_thread(lambda: _call_back(callbacks, why))

    def _close(self) -> list[Callable[[Ending], object]]:
        """Ends the reservations and the tasks, and returns the callbacks, which it forgets."""
        with self._lock:
            self.budget.closed = True
            live_grant_ids.discard(self.id)
            for task in self._tasks:
                task.cancel()
            callbacks, self._callbacks = self._callbacks, []
            return callbacks

    async def release(self, restart_wait_s: float | None = None) -> None:
        if self._released or self._process != os.getpid():
            return
        self._close()
        try:
            limit_s = restart_wait_s or ANSWER_LIMIT_S
            await self._connection.call("Release", restart_wait_s, limit_s, grant_id=self.id)
        except BaseException:
            self._connection.release_eventually(grant_id=self.id)
            raise
        self._released = True

    async def leave(self) -> None:
        """Releases without raising, which would hide what the block itself raised."""
        with contextlib.suppress(Error):
            await self.release(_EXIT_LIMIT_S)


class LocalGrant:
    """What a grant does without a call to the daemon, and so alike with and without asyncio."""

    def __init__(self, state: GrantState) -> None:
        self._state = state

    @property
    def id(self) -> str:
        return self._state.id

    @property
    def bytes(self) -> int:
        """On each device."""
        return self._state.bytes

    @property
    def devices(self) -> tuple[GrantDevice, ...]:
        return self._state.devices

    def try_reserve(self, size: Size) -> Reservation | None:
        """Sets aside part of `bytes`, from any thread and with no call to the daemon.

        None if that much is not left, or the grant is known to have ended.
        """
        count = size if type(size) is int and size >= 0 else parse_size(size)
        budget = self._state.budget
        return Reservation(budget, count) if budget.take(count) else None

    def limit_torch(self) -> None:
        """Selects the granted GPUs and caps PyTorch's allocator, now and after each resize.

        Call it before anything else uses CUDA: then those GPUs are all that the process sees.
        """
        self._state.torch_indexes = _torch.select(self.devices)
        _torch.cap(self._state.torch_indexes, self.bytes)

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
        run_blocking(self._state.resize(size))

    def mark_ready(self) -> None:
        """Lets the next grant through the start gate."""
        run_blocking(self._state.change("MarkReady"))

    def on_revoked(self, callback: Callable[[Ending], object]) -> None:
        """Calls back once, on a thread of the package's, with why the grant has ended.

        A release through this object does not count.
        """
        self._state.on_revoked(callback)

    def release(self) -> None:
        """If this raises NoDaemon, the release is still made once the daemon is back."""
        run_blocking(self._state.release())

    def __enter__(self) -> "Grant":
        return self

    def __exit__(self, *exception: object) -> None:
        run_blocking(self._state.leave())
