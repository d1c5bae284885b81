"""The grant of the task or actor that this Ray worker runs."""

import secrets
from dataclasses import dataclass

from gpuadmit._background import run_blocking
from gpuadmit._client import RESTART_PATIENCE, acquire, connection_to
from gpuadmit._errors import FailedPrecondition, InvalidArgument
from gpuadmit._grant import Grant
from gpuadmit._units import Duration, MiB


@dataclass(frozen=True)
class Order:
    """A worker's grant, as the caller placed it."""

    uuid: str
    mib: int
    processes: int
    wait: Duration
    label: str
    key: str


_taken: list[tuple[Order, Grant]] = []


def take(order: Order) -> Grant:
    """The request waits, since Ray may start a worker before the last one has exited."""
    records = run_blocking(connection_to(None, RESTART_PATIENCE).call("ListRecords")).records
    terms = [record.resource_profile.terms for record in records if record.uuid == order.uuid]
    if not terms:
        raise FailedPrecondition(f"this host no longer has {order.uuid}; start its Ray node again")
    size = order.mib * MiB - order.processes * terms[0].driver_fixed_bytes
    if size <= 0:
        raise InvalidArgument(f"mem: {order.mib} MiB leaves nothing beside the CUDA contexts")
    taken = acquire(
        size,
        devices=order.uuid,
        processes=order.processes,
        wait=order.wait,
        label=order.label,
        adopt=True,
        # An actor that restarts has the same order, and an id grants only once.
        request_id=f"{order.key}:{secrets.token_hex(8)}",
    )
    _taken[:] = [(order, taken)]
    return taken


def grant() -> Grant:
    """That of the task or actor in which it is called."""
    if not _taken:
        raise FailedPrecondition("this is no task or actor of gpuadmit.ray.remote")
    return _taken[0][1]


def own_order() -> Order | None:
    return _taken[0][0] if _taken else None
