"""The asyncio form.

    async with gpuadmit.aio.acquire("20GiB", wait="5m") as grant:
        await serve()

The calls run on an event loop of the package's own, so a lease is renewed even while a model's
loading blocks the caller's.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import os
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from gpuadmit._acquisition import Acquisition
from gpuadmit._background import T, Work, in_background
from gpuadmit._client import RESTART_PATIENCE, connection_to, status_of
from gpuadmit._grant import LocalGrant
from gpuadmit._request import AcquireOptions, to_api
from gpuadmit._units import Duration, Size
from gpuadmit._values import DeviceStatus, Ending, Recall

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["Acquiring", "Client", "Grant", "acquire", "status"]

# An event loop holds its tasks only weakly.
_callback_tasks: set[asyncio.Future[object]] = set()
# The calls made in each loop's current turn. They are handed over together, because waking the
# package's thread gives up the GIL, and a thousand of those would stall the caller's loop.
_batches: dict[asyncio.AbstractEventLoop, list[Work[None]]] = {}


def _to_its_end(work: Work[T]) -> asyncio.Future[T]:
    """Runs `work` in the background, even if the future is cancelled."""
    loop = asyncio.get_running_loop()
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    async def run() -> None:
        try:
            outcome.set_result(await work)
        except Exception as error:
            outcome.set_exception(error)

    if loop not in _batches:
        loop.call_soon(lambda: in_background(_run_all(_batches.pop(loop))))
    _batches.setdefault(loop, []).append(run())
    return asyncio.wrap_future(outcome)


async def _run_all(batch: list[Work[None]]) -> None:
    await asyncio.gather(*batch, return_exceptions=True)


def _on_this_loop(callback: Callable[[T], object]) -> Callable[[T], None]:
    loop = asyncio.get_running_loop()

    def on_loop(news: T) -> None:
        if inspect.isawaitable(result := callback(news)):
            task = asyncio.ensure_future(result)
            _callback_tasks.add(task)
            task.add_done_callback(_callback_tasks.discard)

    def on_thread(news: T) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(on_loop, news)

    return on_thread


class Grant(LocalGrant):
    """As gpuadmit.Grant. A call that is cancelled still runs to its end, unless it waits.

    A callback runs on the current event loop, and may be a coroutine function.
    """

    async def resize(self, size: Size, wait: Duration | None = None) -> None:
        work = self._state.resize(size, wait)
        await (asyncio.wrap_future(in_background(work)) if wait else _to_its_end(work))

    async def set_idle(self, keep: Size = 0, *, can_stop: bool = False, worth: float = 0) -> None:
        await _to_its_end(self._state.set_idle(keep, can_stop, worth))

    async def set_busy(self) -> None:
        await _to_its_end(self._state.change("SetIdle", busy=True))

    async def mark_ready(self) -> None:
        await _to_its_end(self._state.change("MarkReady"))

    def on_recalled(self, callback: Callable[[Recall], object]) -> None:
        self._state.on_recalled(_on_this_loop(callback))

    def on_revoked(self, callback: Callable[[Ending], object]) -> None:
        self._state.on_revoked(_on_this_loop(callback))

    async def release(self) -> None:
        await _to_its_end(self._state.release())

    async def __aenter__(self) -> Grant:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await _to_its_end(self._state.leave(linger=True))


class Acquiring(Coroutine[Any, Any, Grant]):
    """What acquire() returns: a coroutine that `async with` takes too."""

    def __init__(self, coroutine: Coroutine[Any, Any, Grant]) -> None:
        self._coroutine = coroutine

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._coroutine.throw(*exception)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, Grant]:
        return self._coroutine.__await__()

    async def __aenter__(self) -> Grant:
        self._grant = await self._coroutine
        return self._grant

    async def __aexit__(self, *exception: object) -> None:
        await self._grant.__aexit__(*exception)


class Client:
    """As gpuadmit.Client. It belongs to no event loop."""

    def __init__(
        self,
        socket: str | os.PathLike[str] | None = None,
        restart_patience: Duration = RESTART_PATIENCE,
    ) -> None:
        self._connection = connection_to(socket, restart_patience)

    def acquire(self, size: Size, **options: Unpack[AcquireOptions]) -> Acquiring:
        """If it is cancelled, it leaves neither a waiter nor a grant behind."""
        return Acquiring(self._acquire(size, options))

    async def _acquire(self, size: Size, options: AcquireOptions) -> Grant:
        acquisition = Acquisition(self._connection, to_api(size, options))
        try:
            return Grant(await _to_its_end(acquisition.obtain()))
        except asyncio.CancelledError:
            await _to_its_end(acquisition.abandon())
            raise
        except (KeyboardInterrupt, SystemExit):
            in_background(acquisition.abandon()).result()
            raise
        except GeneratorExit:
            # This cannot wait, since the garbage collector may be on the package's own thread.
            in_background(acquisition.abandon())
            raise

    async def status(self) -> list[DeviceStatus]:
        return await _to_its_end(status_of(self._connection))


def acquire(size: Size, **options: Unpack[AcquireOptions]) -> Acquiring:
    """Client.acquire, on the default socket."""
    return Client().acquire(size, **options)


async def status() -> list[DeviceStatus]:
    """Client.status, on the default socket."""
    return await Client().status()
