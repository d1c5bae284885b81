"""What one host's daemon has for Ray, and the grant of a worker there."""

import secrets
from collections import Counter
from dataclasses import dataclass

from gpuadmit._api import Message, field
from gpuadmit._background import run_blocking
from gpuadmit._client import RESTART_PATIENCE, acquire, connection_to
from gpuadmit._connection import Connection
from gpuadmit._errors import FailedPrecondition, InvalidArgument
from gpuadmit._grant import Grant
from gpuadmit._ray_choice import Gpu
from gpuadmit._reachable import reachable_devices
from gpuadmit._units import Duration, MiB

# A resource's name is this and the GPU's UUID.
PREFIX = "gpuadmit_"
TASK, ACTOR = "ray task ", "ray actor "


@dataclass(frozen=True)
class Order:
    """A worker's grant, as the caller placed it."""

    uuid: str
    mib: int
    processes: int
    wait: Duration
    label: str
    key: str


async def _grants(connection: Connection) -> list[Message]:
    page = await connection.call("ListGrants")
    grants = list(page.grants)
    while page.next_page_token:
        page = await connection.call("ListGrants", page_token=page.next_page_token)
        grants += page.grants
    return grants


async def _survey(connection: Connection) -> list[Gpu]:
    """The room is as if Ray ran nothing here."""
    contexts = {
        record.uuid: record.resource_profile.terms.driver_fixed_bytes
        for record in (await connection.call("ListRecords")).records
    }
    devices = (await connection.call("GetStatus", fresh=True)).devices
    held: Counter[tuple[str, str]] = Counter()
    grants = await _grants(connection)
    keys = {grant.request_id.partition(":")[0] for grant in grants}
    for grant in grants:
        uuid = grant.devices[0].uuid
        for kind in (TASK, ACTOR):
            if grant.label.startswith(kind):
                held[kind, uuid] += grant.bytes + grant.processes * contexts.get(uuid, 0)
    gpus = []
    for device in devices:
        uuid = device.uuid
        is_open = field(device, "open_to_caller") is not False
        if uuid in contexts and device.grantable_bytes and is_open:
            context = contexts[uuid]
            gpu = Gpu(uuid, (device.grantable_bytes + context) // MiB, context // MiB, holders=keys)
            gpu.held = (held[TASK, uuid] + held[ACTOR, uuid]) // MiB
            if field(device, "health") == "HEALTHY":
                left = device.available_bytes + device.blocked_bytes
                without_tasks = (left and left + context) + held[TASK, uuid]
                gpu.room_after_tasks = without_tasks // MiB
                gpu.room = (without_tasks + held[ACTOR, uuid]) // MiB
            else:
                gpu.problem = f"{field(device, 'health').lower()}: {device.cause}"
            gpus.append(gpu)
    return gpus


def survey() -> list[Gpu]:
    return run_blocking(_survey(connection_to(None, "0s")))


def resources() -> dict[str, int]:
    """This host's custom resources for Ray: the MiB of each GPU that this process can reach."""
    gpus = survey()
    reachable = run_blocking(reachable_devices(connection_to(None, "0s")))
    return {PREFIX + gpu.uuid: gpu.total for gpu in gpus if not reachable or gpu.uuid in reachable}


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
