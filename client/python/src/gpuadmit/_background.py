"""Runs the package's coroutines: on its one event loop, or to their end on the caller's thread.

A blocking call stays on its caller's thread, so that it works in an atexit handler or a finalizer,
where no other thread may be able to run.
"""

import asyncio
import concurrent.futures
import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeAlias, TypeVar

from gpuadmit._exit import end_starts_at_exit, starting_thread

T = TypeVar("T")
Work: TypeAlias = Coroutine[Any, Any, T]

# By pid, since a forked child does not have its parent's threads.
_loops: dict[int, asyncio.AbstractEventLoop] = {}
_this_thread = threading.local()


def on_new_thread(work: Callable[[], object]) -> None:
    with starting_thread():
        threading.Thread(target=work, name="gpuadmit", daemon=True).start()


def call_back(callbacks: list[Callable[[T], object]], news: T) -> None:
    """Calls each in turn, on a new thread. Hold no lock: at exit this may never return."""

    def call_each() -> None:
        for callback in callbacks:
            try:
                callback(news)
            except Exception:
                logging.getLogger("gpuadmit").exception("a grant's callback failed")

    if callbacks:
        on_new_thread(call_each)


def result_of(future: Future[T]) -> T:
    """Wakes now and then: a signal that another thread has taken interrupts no wait of this one."""
    while not future.done():
        with contextlib.suppress(concurrent.futures.TimeoutError):
            future.exception(timeout=0.2)
    return future.result()


def in_background(work: Work[T]) -> Future[T]:
    """Starts `work` on the package's event loop. Cancelling the future cancels it."""
    if os.getpid() not in _loops:
        end_starts_at_exit()
        loop = asyncio.SelectorEventLoop()
        on_new_thread(loop.run_forever)
        if _loops.setdefault(os.getpid(), loop) is not loop:
            loop.call_soon_threadsafe(loop.stop)
    return asyncio.run_coroutine_threadsafe(work, _loops[os.getpid()])


def is_blocking() -> bool:
    """Whether the current coroutine is under run_blocking(), and so must block, not suspend."""
    return getattr(_this_thread, "blocks", False)


def run_blocking(work: Work[T]) -> T:
    before, _this_thread.blocks = is_blocking(), True
    try:
        work.send(None)
    except StopIteration as returned:
        result: T = returned.value
        return result
    finally:
        _this_thread.blocks = before
    raise RuntimeError("a blocking call was suspended")


async def sleep(seconds: float) -> None:
    if is_blocking():
        time.sleep(seconds)
    else:
        await asyncio.sleep(seconds)
