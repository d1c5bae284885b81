"""Tells a process that waits for memory which only the end of its own grants could free."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Iterator

from gpuadmit._api import field
from gpuadmit._connection import Connection
from gpuadmit._errors import Error
from gpuadmit._grant import live_grant_ids

_DELAY_S = 1.0
# The request ids that each connection's next look at the queue is for. Only the loop uses this.
_unchecked: dict[Connection, set[str]] = {}


@contextlib.contextmanager
def warning_of_self_wait(connection: Connection, request_id: str) -> Iterator[None]:
    """One listing of the queue serves all the requests that began to wait within a second."""
    if connection not in _unchecked:
        loop = asyncio.get_running_loop()
        loop.call_later(_DELAY_S, lambda: loop.create_task(_check(connection)))
    request_ids = _unchecked.setdefault(connection, set())
    request_ids.add(request_id)
    try:
        yield
    finally:
        request_ids.discard(request_id)


async def _check(connection: Connection) -> None:
    request_ids, token = _unchecked.pop(connection), ""
    own = sorted({*live_grant_ids, os.environ.get("GPUADMIT_GRANT_ID", "")} - {""})
    with contextlib.suppress(Error):
        while own and request_ids:
            page = await connection.call("ListGrants", page_token=token)
            ours = (waiter for waiter in page.waiters if waiter.request_id in request_ids)
            if any(field(waiter, "state") == "WAITING_FOR_ITSELF" for waiter in ours):
                message = "gpuadmit: waiting for memory of this process's own grants; release %s"
                logging.getLogger("gpuadmit").warning(message, " or ".join(own))
                return
            if not (token := page.next_page_token):
                return
