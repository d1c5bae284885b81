"""A program written against the released Python package, for the machine `workstation`."""

import asyncio
import dataclasses
import json
import queue

import gpuadmit


def say(**values):
    print(json.dumps(values, default=dataclasses.asdict), flush=True)


say(package=gpuadmit.__file__)
client = gpuadmit.Client(restart_patience="30s")
options = {"devices": [0, "1"], "gpu_count": 2, "min_capability": "8.0", "pack": True, "wait": 60}
options |= {"priority": 3, "label": "llama", "request_id": "every", "processes": 2, "streams": 3}
options |= {"ttl": "1h", "gate": True, "gate_timeout": "10m", "adopt": True}
with client.acquire("1GiB..2GiB", **options) as grant:
    endings = queue.Queue()
    grant.on_revoked(endings.put)
    grant.mark_ready()
    grant.resize("3GiB")
    with grant.try_reserve(2 * gpuadmit.GiB):
        say(id=grant.id, bytes=grant.bytes, devices=grant.devices, more=grant.try_reserve("2GiB"))
    say(ending=endings.get().reason)

try:
    gpuadmit.acquire("1TiB", devices=2)
except gpuadmit.Refused as refused:
    say(reason=refused.reason, can_wait=refused.waiting_can_help, device=refused.devices[0])
try:
    gpuadmit.acquire("1GiB", devices=9)
except gpuadmit.InvalidArgument:
    say(health=[device.health for device in gpuadmit.status()])


async def main():
    async with gpuadmit.aio.acquire("4GiB", devices=2, lease_only=True, ttl="1h") as lease:
        await lease.resize("2GiB")
        say(granted=(await gpuadmit.aio.status())[2].granted_bytes)


asyncio.run(main())
