"""One request on its way to a grant.

It runs on the package's event loop, where no KeyboardInterrupt or cancellation of the caller can
come between the daemon's answer and its being recorded.
"""

import asyncio
import contextlib
import secrets
import time

from gpuadmit._api import Message, ending_of, field, grant_of
from gpuadmit._connection import Connection, check_not_forked
from gpuadmit._errors import Error, FailedPrecondition, NoDaemon, Refused
from gpuadmit._grant import GrantState
from gpuadmit._reachable import reachable_devices
from gpuadmit._self_wait import warning_of_self_wait
from gpuadmit._values import Ending

_WITHDRAWAL_LIMIT_S = 2.0


class Acquisition:
    def __init__(self, connection: Connection, request: Message) -> None:
        check_not_forked()
        self._connection = connection
        self._request = request
        self._task: asyncio.Task[GrantState] | None = None
        self._was_sent = False
        self._abandoned = False
        self._id_is_ours = not request.request_id
        if self._id_is_ours:
            request.request_id = secrets.token_hex(12)

    async def obtain(self) -> GrantState:
        self._task = asyncio.create_task(self._obtain())
        return await self._task

    async def abandon(self) -> None:
        """For a caller that will not take the outcome: leaves neither a waiter nor a grant."""
        self._abandoned = True
        if (task := self._task) is None:
            return
        deadline, pause = time.monotonic() + _WITHDRAWAL_LIMIT_S, 0.002
        # Inside the daemon, a withdrawal can overtake a request that was cancelled on its way in,
        # which is then granted to nobody. So the call is withdrawn until it is answered.
        with contextlib.suppress(Error):
            while self._was_sent and not task.done() and time.monotonic() < deadline:
                await self._release(0)
                await asyncio.wait([task], timeout=pause)
                pause *= 2
        task.cancel()
        with contextlib.suppress(Exception, asyncio.CancelledError):
            await (await task).leave()

    async def _obtain(self) -> GrantState:
        request, grant = self._request, None
        names_cgroup = request.cgroup or request.pods
        if not (request.devices or request.HasField("pid") or request.lease_only or names_cgroup):
            request.devices.extend(await reachable_devices(self._connection))
        try:
            with warning_of_self_wait(self._connection, request.request_id):
                grant = await self._ask()
            if names_cgroup and grant.HasField("pid"):
                raise FailedPrecondition(
                    "the daemon is too old to bind a grant to a cgroup or a pod; upgrade it"
                )
            state = GrantState(self._connection, grant)
        except (Exception, asyncio.CancelledError) as error:
            # The grant may have been on its way.
            if grant or (self._was_sent and isinstance(error, asyncio.CancelledError | NoDaemon)):
                await self._withdraw()
            raise
        if field(grant, "gate") == "WAITING":
            try:
                await self._pass_gate(state.id)
            except (Exception, asyncio.CancelledError):
                await state.leave()
                raise
        return state

    async def _ask(self) -> Message:
        def note_sending() -> None:
            if self._abandoned:
                raise asyncio.CancelledError
            self._was_sent = True

        return grant_of(await self._connection.call_waiting("Acquire", self._request, note_sending))

    async def _pass_gate(self, grant_id: str) -> None:
        grant = await self._connection.watch(
            grant_id, lambda now: field(now, "gate") != "WAITING" or now.HasField("recall")
        )
        if grant.HasField("ending"):
            why = ending_of(grant)
        elif field(grant, "gate") == "WAITING":
            why = Ending("RELEASED", f"it was recalled for {grant.recall.waiter.name}")
        else:
            return
        message = f"grant {grant_id} ended at the start gate: {why}"
        raise Refused(message, "GRANT_ENDED", not grant.HasField("ending"), ending=why)

    async def _release(self, restart_wait_s: float) -> None:
        request_id, limit_s = self._request.request_id, _WITHDRAWAL_LIMIT_S
        await self._connection.call("Release", restart_wait_s, limit_s, request_id=request_id)

    async def _withdraw(self) -> None:
        # A caller with an id of its own may repeat it, and a late release would end that grant.
        release_later = self._id_is_ours
        try:
            if self._abandoned:
                with contextlib.suppress(Error):
                    await self._release(_WITHDRAWAL_LIMIT_S)
                    release_later = False
        finally:
            if release_later:
                self._connection.release_eventually(request_id=self._request.request_id)
