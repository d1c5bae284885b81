"""A grant, and the background tasks that renew and watch it."""

import asyncio
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NoReturn

from gpuadmit import _torch
from gpuadmit._api import Message, ending_of, grant_of, value_of
from gpuadmit._background import (
    Work,
    call_back,
    in_background,
    is_blocking,
    result_of,
    run_blocking,
    sleep,
)
from gpuadmit._connection import ANSWER_LIMIT_S, Connection, check_not_forked
from gpuadmit._errors import Error, FailedPrecondition, NoDaemon, Refused, ending_from
from gpuadmit._recalls import Recalls
from gpuadmit._request import request_of
from gpuadmit._reservation import Budget, Reservation
from gpuadmit._units import Duration, Size, parse_request_size, parse_size
from gpuadmit._values import Ending, GrantDevice, Recall

# Leaving a `with` may not block for as long as a call may.
_EXIT_LIMIT_S = 1.0
# Of this process, including those whose objects were dropped without a release.
live_grant_ids: set[str] = set()


class GrantState:
    """What both forms of a grant share. Its methods may be called from any thread."""

    def __init__(self, connection: Connection, grant: Message) -> None:
        self.id: str = grant.id
        self.bytes: int = grant.bytes
        self.devices = tuple(value_of(GrantDevice, device) for device in grant.devices)
        self.budget = Budget(grant.bytes)
        self.revocation: Ending | None = None
        self.recalls = Recalls()
        self.torch_indexes: list[int] = []
        self._connection = connection
        self._process = os.getpid()
        self._released = False
        self._watched = False
        self._tasks: list[Future[None]] = []
        self._resizing = threading.Lock()
        self._growth: tuple[int, Future[None]] | None = None  # that waits, with its size
        # For the callbacks and the ending. A signal handler may release while its thread holds it.
        self._lock = threading.RLock()
        self._callbacks: list[Callable[[Ending], object]] = []
        live_grant_ids.add(self.id)
        if grant.ttl_ms:
            self._tasks.append(in_background(self._renew(grant)))
        if grant.preemptible or grant.max_time_ms or grant.yield_when_idle_ms:
            self._start_watching()

    async def _renew(self, grant: Message) -> None:
        self._revoke(await self._connection.keep_renewing(grant))

    async def resize(self, size: Size, wait: Duration | None) -> None:
        check_not_forked()
        count = parse_request_size(size)
        request = request_of("Resize", grant_id=self.id, bytes=count, wait=wait or 0)
        # Blocking on the lock would stop the event loop on which its owner may be waiting.
        while not self._resizing.acquire(blocking=False):
            if (growth := self._growth) and growth[0] != count:
                self._growth = None
                growth[1].cancel()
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
                call = self._take_answer(self._connection.call_waiting("Resize", request))
                await (self._grow(count, call) if count > before and request.wait_ms else call)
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

    async def _grow(self, count: int, call: Work[None]) -> None:
        """Waits so that a resize to another size can take its place."""
        future = in_background(call)
        self._growth = (count, future)
        try:
            result_of(future) if is_blocking() else await asyncio.wrap_future(future)
        except (asyncio.CancelledError, concurrent.futures.CancelledError):
            if self._growth:
                raise
            message = f"another resize of grant {self.id} took the place of this one"
            raise Refused(message, "WAIT_ELAPSED", True) from None
        finally:
            self._growth = None
            future.cancel()

    async def set_idle(self, keep: Size, can_stop: bool, worth: float) -> None:
        asked = request_of("SetIdle", keep=keep, can_stop=can_stop, worth=worth)
        await self.change("SetIdle", **{about.name: value for about, value in asked.ListFields()})
        self._start_watching()

    async def change(self, name: str, **fields: Any) -> None:
        await self._take_answer(self._connection.call(name, grant_id=self.id, **fields))

    async def _take_answer(self, call: Work[Message]) -> None:
        try:
            self.recalls.note(grant_of(await call))
        except Refused as refused:
            if refused.reason == "GRANT_ENDED":
                self._revoke(ending_from(refused))
            raise

    def on_revoked(self, callback: Callable[[Ending], object]) -> None:
        check_not_forked()
        with self._lock:
            why = self.revocation
            if why is None and not self.budget.closed:
                self._callbacks.append(callback)
                self._start_watching()
        if why is not None:
            call_back([callback], why)

    def on_recalled(self, callback: Callable[[Recall], object]) -> None:
        check_not_forked()
        self.recalls.add_callback(callback)
        self._start_watching()

    def _start_watching(self) -> None:
        with self._lock:
            if not (self._watched or self.budget.closed):
                self._watched = True
                self._tasks.append(in_background(self._watch()))

    async def _watch(self) -> None:
        def follow(grant: Message) -> bool:
            self.recalls.note(grant)
            return False

        try:
            why = ending_of(await self._connection.watch(self.id, follow))
        except Error as error:
            why = ending_from(error)
        self._revoke(why)

    def _revoke(self, why: Ending) -> None:
        with self._lock:
            if self.budget.closed:
                return
            self.revocation = why
            callbacks = self._close()
        call_back(callbacks, why)

    def _close(self) -> list[Callable[[Ending], object]]:
        """Ends the reservations and the tasks, and returns the callbacks, which it forgets."""
        with self._lock:
            self.budget.closed = True
            self.recalls.close()
            live_grant_ids.discard(self.id)
            for task in self._tasks:
                task.cancel()
            callbacks, self._callbacks = self._callbacks, []
            return callbacks

    async def release(self, restart_wait_s: float | None = None, linger: bool = False) -> None:
        if self._released or self._process != os.getpid():
            return
        self._close()
        try:
            limit_s = restart_wait_s or ANSWER_LIMIT_S
            await self._connection.call(
                "Release", restart_wait_s, limit_s, grant_id=self.id, linger=linger
            )
        except BaseException:
            self._connection.release_eventually(grant_id=self.id, linger=linger)
            raise
        self._released = True

    async def leave(self, linger: bool = False) -> None:
        """Releases without raising, which would hide what the block itself raised."""
        with contextlib.suppress(Error):
            await self.release(_EXIT_LIMIT_S, linger)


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

    @property
    def recall(self) -> Recall | None:
        """The recall that stands, if there is one."""
        return self._state.recalls.standing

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

    def resize(self, size: Size, wait: Duration | None = None) -> None:
        """Free the memory before shrinking, and allocate it only after growing.

        It fails rather than shrink below what is reserved. Growth ends idleness. With `wait` it
        queues, and can recall other grants.
        """
        run_blocking(self._state.resize(size, wait))

    def set_idle(self, keep: Size = 0, *, can_stop: bool = False, worth: float = 0) -> None:
        """Offers all but `keep` to waiters of the grant's priority or higher.

        With `can_stop` it offers the rest too. Within a priority the lowest worth goes first.
        """
        run_blocking(self._state.set_idle(keep, can_stop, worth))

    def set_busy(self) -> None:
        """Takes the offer back, which declines a recall that does not preempt."""
        run_blocking(self._state.change("SetIdle", busy=True))

    def on_recalled(self, callback: Callable[[Recall], object]) -> None:
        """Calls back once for each recall, on a thread of the package's."""
        self._state.on_recalled(callback)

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
        run_blocking(self._state.leave(linger=True))
