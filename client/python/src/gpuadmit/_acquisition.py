"""One request on its way to a grant.

It runs on a thread of its own, where no KeyboardInterrupt or cancellation can fall between the
daemon's answer and our knowing of it.
"""

import contextlib
import math
import secrets
import time
from concurrent.futures import Future, wait

import grpc

from gpuadmit._api import Message, ending_of, field, grant_of
from gpuadmit._connection import ANSWER_LIMIT_S, Connection, check_not_forked
from gpuadmit._errors import Error, NoDaemon, Refused
from gpuadmit._grant import Holding
from gpuadmit._reachable import reachable_devices
from gpuadmit._threads import Stop, Stopped, in_background
from gpuadmit._units import FOREVER_MS

_WITHDRAWAL_LIMIT_S = 2.0


class Acquisition:
    def __init__(self, connection: Connection, request: Message) -> None:
        check_not_forked()
        self.outcome: Future[Holding] = Future()
        self._connection = connection
        self._request = request
        self._stop = Stop()
        self._was_sent = False
        self._abandoned = False
        self._id_is_ours = not request.request_id
        if self._id_is_ours:
            request.request_id = secrets.token_hex(12)

    def start(self) -> None:
        in_background(self._run)

    def abandon(self) -> None:
        """For a caller that will not take the outcome: leaves neither a waiter nor a grant."""
        self._abandoned = True
        request_id, limit_s = self._request.request_id, _WITHDRAWAL_LIMIT_S
        deadline = time.monotonic() + limit_s
        # Inside the daemon, a withdrawal can overtake a request that was cancelled on its way in,
        # which is then granted to nobody. So the call is withdrawn until it is answered.
        try:
            with contextlib.suppress(Error):
                while self._was_sent and not self.outcome.done() and time.monotonic() < deadline:
                    self._connection.call("Release", None, 0, limit_s, request_id=request_id)
                    wait([self.outcome], 0.002)
        finally:
            self._stop.request()
        if not self.outcome.cancel() and self.outcome.exception() is None:
            self.outcome.result().leave()

    def _run(self) -> None:
        if self.outcome.set_running_or_notify_cancel():
            try:
                self.outcome.set_result(self._obtain())
            except Exception as error:
                self.outcome.set_exception(error)

    def _obtain(self) -> Holding:
        request, grant = self._request, None
        if not (request.devices or request.HasField("pid") or request.lease_only):
            request.devices.extend(reachable_devices(self._connection, self._stop))
        try:
            grant = self._ask()
            holding = Holding(self._connection, grant)
        except Exception as error:
            # The grant may have been on its way.
            if grant or (self._was_sent and isinstance(error, Stopped | NoDaemon)):
                self._withdraw(isinstance(error, Stopped))
            raise
        if field(grant, "gate") == "WAITING":
            try:
                self._pass_gate(holding)
            except Exception:
                holding.leave()
                raise
        return holding

    def _ask(self) -> Message:
        request, connection = self._request, self._connection
        waits, forever = request.wait_ms > 0, request.wait_ms >= FOREVER_MS
        deadline = math.inf if forever else time.monotonic() + request.wait_ms / 1000

        def try_once(channel: grpc.Channel) -> Message:
            left_s = max(deadline - time.monotonic(), 0.001)
            if waits and not forever:
                request.wait_ms = math.ceil(left_s * 1000)
            # In this order, so that abandon() either sees the call or prevents it.
            self._was_sent = True
            if self._abandoned:
                raise Stopped
            return connection.send(channel, "Acquire", request, left_s + ANSWER_LIMIT_S, self._stop)

        return grant_of(
            connection.persist(
                try_once, self._stop, lambda away: max(away + connection.patience_s, deadline)
            )
        )

    def _pass_gate(self, holding: Holding) -> None:
        grant = self._connection.watch(
            holding.id, self._stop, lambda state: field(state, "gate") != "WAITING"
        )
        if grant.HasField("ending"):
            message = f"grant {holding.id} ended at the start gate: {grant.ending.message}"
            raise Refused(message, "GRANT_ENDED", ending=ending_of(grant))

    def _withdraw(self, at_once: bool) -> None:
        request_id, limit_s = self._request.request_id, _WITHDRAWAL_LIMIT_S
        if at_once:
            with contextlib.suppress(Error):
                self._connection.call("Release", None, limit_s, limit_s, request_id=request_id)
                return
        # A caller with an id of its own may repeat it, and a late release would end that grant.
        if self._id_is_ours:
            self._connection.release_eventually(request_id=request_id)
