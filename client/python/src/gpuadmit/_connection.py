"""The API's calls, each of which is repeated through a restart of the daemon."""

import asyncio
import contextlib
import math
import os
import socket
import threading
import time
import urllib.parse
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import grpc

from gpuadmit._api import METHODS, Message, field, grant_of
from gpuadmit._background import T, Work, in_background, is_blocking, on_new_thread, sleep
from gpuadmit._errors import (
    Error,
    FailedPrecondition,
    InvalidArgument,
    LimitReached,
    NoDaemon,
    NotFound,
    PermissionDenied,
    Refused,
    ending_from,
)
from gpuadmit._exit import starting_thread
from gpuadmit._units import FOREVER_MS
from gpuadmit._values import Ending

# How long a daemon that is there may take, beyond the call's own wait. One that starts beside a
# hung GPU can need most of this.
ANSWER_LIMIT_S = 60.0
_FIRST_RETRY_S = 0.002
_SLOWEST_RETRY_S = 0.1
_LONGEST_PATH = 107
_CHANNEL_OPTIONS = [
    ("grpc.default_authority", "localhost"),
    ("grpc.enable_http_proxy", 0),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.max_receive_message_length", 64 << 20),
    # Or a new channel would inherit the back-off of the one that failed.
    ("grpc.use_local_subchannel_pool", 1),
]
_ERRORS = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidArgument,
    grpc.StatusCode.NOT_FOUND: NotFound,
    grpc.StatusCode.PERMISSION_DENIED: PermissionDenied,
    grpc.StatusCode.FAILED_PRECONDITION: FailedPrecondition,
    grpc.StatusCode.RESOURCE_EXHAUSTED: LimitReached,
}

# The process in which gRPC has started its threads.
_grpc_process: int | None = None


def check_not_forked() -> None:
    if _grpc_process not in (None, os.getpid()):
        raise FailedPrecondition(
            "gRPC cannot be used in a forked child once its parent has used it; start the child "
            'with the "spawn" or "forkserver" method, or acquire only in the children'
        )


async def _outcome(future: Any, cancel_call: Callable[[], object]) -> Message:
    """Awaits a future of gRPC's or of a thread's, and ends the call however that turns out."""
    loop, done = asyncio.get_running_loop(), asyncio.Event()
    future.add_done_callback(lambda _: loop.call_soon_threadsafe(done.set))
    try:
        await done.wait()
        return future.result()
    finally:
        cancel_call()


class Connection:
    def __init__(self, path: str, restart_wait_s: float) -> None:
        self.path = path
        self.restart_wait_s = restart_wait_s
        self._lock = threading.Lock()
        self._channel: grpc.Channel | None = None
        self._has_connected = False

    async def call(
        self,
        name: str,
        restart_wait_s: float | None = None,
        limit_s: float = ANSWER_LIMIT_S,
        **fields: object,
    ) -> Message:
        request = METHODS[name].request(**fields)
        wait_s = self.restart_wait_s if restart_wait_s is None else restart_wait_s
        return await self.retry(
            lambda channel: self.send(channel, name, request, limit_s), lambda away: away + wait_s
        )

    async def call_waiting(
        self, name: str, request: Message, before_each_try: Callable[[], None] = lambda: None
    ) -> Message:
        """For a request with a `wait_ms`, for the rest of which the daemon may be away."""
        waits, forever = request.wait_ms > 0, request.wait_ms >= FOREVER_MS
        deadline = math.inf if forever else time.monotonic() + request.wait_ms / 1000

        async def try_once(channel: grpc.Channel) -> Message:
            left_s = max(deadline - time.monotonic(), 0.001)
            if waits and not forever:
                request.wait_ms = math.ceil(left_s * 1000)
            before_each_try()
            return await self.send(channel, name, request, left_s + ANSWER_LIMIT_S)

        return await self.retry(try_once, lambda away: max(away + self.restart_wait_s, deadline))

    async def send(
        self, channel: grpc.Channel, name: str, request: Message, limit_s: float
    ) -> Message:
        """One try of a call."""
        method = METHODS[name]
        stub = channel.unary_unary(
            method.path, method.request.SerializeToString, method.response.FromString
        )
        timeout = limit_s if math.isfinite(limit_s) else None
        if is_blocking():
            response = stub(request, timeout)
        else:
            # grpc.aio is avoided, since it logs errors when two event loops of a process use it.
            with starting_thread():
                call = stub.future(request, timeout)
            response = await _outcome(call, call.cancel)
        if hasattr(response, "refusal") and field(response.refusal, "reason") == "CLOSING":
            raise NoDaemon(f"the daemon at {self.path} has stopped")
        return response

    async def retry(
        self, try_once: Callable[[grpc.Channel], Work[T]], give_up_at: Callable[[float], float]
    ) -> T:
        """Tries until the daemon answers. `give_up_at` is given the time when it went away."""
        away_since, pause = None, _FIRST_RETRY_S
        while True:
            channel, began = None, time.monotonic()
            try:
                channel = self._connect()
                return await try_once(channel)
            except NoDaemon as error:
                problem = str(error)
            except grpc.RpcError as error:
                problem = f"the daemon at {self.path} does not answer"
                if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                    raise NoDaemon(problem) from None
                # Our own cancelling raises CancelledError, so CANCELLED is a daemon that stops.
                if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
                    raise _ERRORS.get(error.code(), Error)(error.details()) from None
            now = time.monotonic()
            if away_since is None or (channel and now - began > 1):
                away_since = now  # after it was back for a while, this is a new absence
            with self._lock:
                # Other calls may still be on it, so it is dropped rather than closed.
                if self._channel is channel:
                    self._channel = None
            if not self._has_connected or now >= give_up_at(away_since):
                raise NoDaemon(problem)
            await sleep(pause)
            pause = min(2 * pause, _SLOWEST_RETRY_S)

    def _connect(self) -> grpc.Channel:
        global _grpc_process
        check_not_forked()
        with self._lock:
            if self._channel is None:
                self._check_listening()
                _grpc_process = os.getpid()
                target = "unix://" + urllib.parse.quote(os.fsencode(self.path))
                self._channel = grpc.insecure_channel(target, _CHANNEL_OPTIONS)
                self._has_connected = True
            return self._channel

    def _check_listening(self) -> None:
        """gRPC's own connecting hides the cause of a failure, and backs off for seconds."""
        if (length := len(os.fsencode(self.path))) > _LONGEST_PATH:
            raise InvalidArgument(
                f'the socket path "{self.path}" has {length} bytes, '
                f"and must have 1 to {_LONGEST_PATH}"
            )
        try:
            # A full backlog is a daemon that is busy or starting.
            with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(BlockingIOError):
                probe.setblocking(False)
                probe.connect(self.path)
        except OSError as error:
            raise NoDaemon(
                f"no daemon at {self.path}: {error.strerror}; "
                "start gpuadmitd, or name its socket with GPUADMIT_SOCKET"
            ) from None

    def release_eventually(self, **target: object) -> None:
        """Releases whenever the daemon is back. The grant would stay until this process exits."""
        in_background(self.call("Release", math.inf, math.inf, **target))

    async def watch(self, grant_id: str, until: Callable[[Message], bool]) -> Message:
        """The grant's first state that has ended or satisfies `until`, through any absence."""
        method = METHODS["WatchGrant"]

        async def try_once(channel: grpc.Channel) -> Message:
            stub = channel.unary_stream(
                method.path, method.request.SerializeToString, method.response.FromString
            )
            with starting_thread():
                stream = stub(method.request(grant_id=grant_id))
            found: Future[Message] = Future()

            def read() -> None:
                try:
                    grants = (response.grant for response in stream)
                    found.set_result(next(g for g in grants if g.HasField("ending") or until(g)))
                except StopIteration:
                    found.set_exception(NoDaemon(f"the daemon at {self.path} has stopped"))
                except grpc.RpcError as error:
                    found.set_exception(error)

            # grpcio reads a stream only by blocking.
            on_new_thread(read)
            return await _outcome(found, stream.cancel)

        while True:
            try:
                return await self.retry(try_once, lambda _: math.inf)
            except LimitReached:
                await sleep(1)  # the daemon may have room for another call later

    async def keep_renewing(self, grant: Message) -> Ending:
        """Renews the lease until it is cancelled, or returns why the grant has ended."""
        # A repeated request id can return a grant whose lease is nearly over.
        left_ms = grant.expires_in_ms
        while True:
            await sleep(max(left_ms / 3, 1) / 1000)
            try:
                left_ms = grant_of(await self.call("Renew", math.inf, grant_id=grant.id)).ttl_ms
            except (Refused, NotFound) as error:
                return ending_from(error)
            except Error:
                left_ms = grant.ttl_ms
