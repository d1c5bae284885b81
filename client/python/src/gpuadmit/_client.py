"""The blocking form."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING

from gpuadmit._acquisition import Acquisition
from gpuadmit._api import value_of
from gpuadmit._background import in_background, result_of, run_blocking
from gpuadmit._connection import Connection
from gpuadmit._grant import Grant
from gpuadmit._paths import find_socket
from gpuadmit._request import AcquireOptions, to_api
from gpuadmit._units import Duration, Size, wait_milliseconds
from gpuadmit._values import DeviceStatus

if TYPE_CHECKING:
    from typing_extensions import Unpack

RESTART_PATIENCE = "30s"


@functools.cache
def _shared_connection(path: str, restart_wait_ms: int) -> Connection:
    return Connection(path, restart_wait_ms / 1000)


def connection_to(socket: str | os.PathLike[str] | None, restart_wait: Duration) -> Connection:
    return _shared_connection(find_socket(socket), wait_milliseconds(restart_wait))


async def status_of(connection: Connection) -> list[DeviceStatus]:
    return [value_of(DeviceStatus, one) for one in (await connection.call("GetStatus")).devices]


class Client:
    """Cheap to make, and safe to share between threads.

    The socket defaults to GPUADMIT_SOCKET, and then to the installed one. A call fails at once if
    no daemon has ever answered there. If one has, it waits for `restart_patience` for it to return.
    """

    def __init__(
        self,
        socket: str | os.PathLike[str] | None = None,
        restart_patience: Duration = RESTART_PATIENCE,
    ) -> None:
        self._connection = connection_to(socket, restart_patience)

    def acquire(self, size: Size, **options: Unpack[AcquireOptions]) -> Grant:
        """Asks for `size` on each GPU: "20GiB", "50%", "all", or "auto" with a label.

        Of a range, such as "8GiB..20GiB" or "8GiB..", it gets the most that fits.
        It raises Refused if that is not granted within `wait`, by default at once. If it is
        interrupted, it leaves neither a waiter nor a grant behind.
        """
        acquisition = Acquisition(self._connection, to_api(size, options))
        try:
            return Grant(result_of(in_background(acquisition.obtain())))
        except BaseException:
            in_background(acquisition.abandon()).result()
            raise

    def status(self) -> list[DeviceStatus]:
        """Each device's health and arithmetic, by ordinal."""
        return run_blocking(status_of(self._connection))


def acquire(size: Size, **options: Unpack[AcquireOptions]) -> Grant:
    """Client.acquire, on the default socket."""
    return Client().acquire(size, **options)


def status() -> list[DeviceStatus]:
    """Client.status, on the default socket."""
    return Client().status()
