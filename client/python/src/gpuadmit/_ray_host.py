"""What one host's daemon has for Ray."""

from collections import Counter

from gpuadmit._api import Message, field
from gpuadmit._background import run_blocking
from gpuadmit._client import connection_to
from gpuadmit._connection import Connection
from gpuadmit._ray_choice import Gpu
from gpuadmit._reachable import reachable_devices
from gpuadmit._units import MiB

# A resource's name is this and the GPU's UUID.
PREFIX = "gpuadmit_"
# A grant's label is one of these and the name of its function or class.
TASK, ACTOR = "ray task ", "ray actor "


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
