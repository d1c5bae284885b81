#!/usr/bin/env python3
"""Checks gpuadmit against this host's real GPUs, with a daemon of its own.

It compares each startup record with nvidia-smi and CUDA, shows that the daemon holds no GPU memory,
and has CUDA processes allocate every byte that they are granted until a GPU is full. None of their
use may ever count as foreign. It fills only GPUs that have no compute process, within
CUDA_VISIBLE_DEVICES (read in PCI order).

Exit status: 0 passed, 1 failed, 77 skipped.
"""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path
from typing import Any

from real_host import (
    PASSED,
    SIMULATED,
    SKIPPED,
    CheckError,
    GiB,
    Gpus,
    MiB,
    RealHost,
    Verdict,
    command_line,
    conclude,
    next_line,
    processes_on,
    smi,
    wait_until,
)

# Less than the smallest CUDA context, and more than the driver's own drift.
NOISE_MIB = 64


def used_mib(uuid: str) -> int | None:
    with contextlib.suppress(CheckError):
        for row in smi("gpu", "uuid", "memory.used"):
            if row.get("uuid") == uuid and "memory.used" in row:
                return int(row["memory.used"])
    return None


def compare(host: RealHost, record: Any, gpu: dict[str, str], cuda: dict[str, str] | None) -> None:
    same, facts = host.report.same, record["facts"]
    same("the name", record.get("model_name"), "nvidia-smi", gpu.get("name"))
    same("the driver", facts.get("driver_version"), "nvidia-smi", gpu.get("driver_version"))
    # nvidia-smi spells the domain with eight digits.
    address = gpu.get("pci.bus_id", "").lower()
    address = address[4:] if address.startswith("0000") and address.find(":") == 8 else address
    same("the PCI address", facts.get("pci_address"), "nvidia-smi", address or None)
    ours, theirs = record.get("physical_total_bytes"), gpu.get("memory.total")
    if ours is not None and theirs is not None:
        text = f"the physical total is {ours} bytes, and nvidia-smi's {theirs} MiB"
        host.report.expect(abs(ours - int(theirs) * MiB) < MiB, text)
    elif not facts.get("mig_mode"):  # there, only root may read it
        same("the physical total", ours, "nvidia-smi", theirs)
    if facts.get("mig_mode"):
        status = record["memory_manager_installation"]["status"]
        same("in MIG mode, the installation", status, "the rule", "UNINSTALLED")
    elif cuda is None:
        host.report.expect(False, "CUDA does not list this GPU")
    else:
        same("the ordinal", record["device_ordinal"], "CUDA", int(cuda["ordinal"]))
        same("the visible total", facts["visible_bytes"], "CUDA", int(cuda["total_bytes"]))
        capability = f"{cuda['major']}.{cuda['minor']}"
        same("the compute capability", facts.get("compute_capability"), "CUDA", capability)
        same("the SM count", facts.get("sm_count"), "CUDA", int(cuda["sm_count"]))
        same("integrated", facts["integrated"], "CUDA", cuda["integrated"] != "0")


def holds_nothing(host: RealHost, uuid: str, used_before: int | None) -> None:
    listed = sorted(processes_on(uuid))
    text = f"with the daemon running, nvidia-smi lists the compute processes {listed}"
    host.report.expect(not listed, text)
    used = used_mib(uuid)
    if used is not None and used_before is not None:
        text = f"{used} MiB is used with the daemon, and {used_before} MiB was without"
        host.report.expect(used - used_before < NOISE_MIB, text)


def foreign_uses(host: RealHost, uuid: str, after_sequence: int) -> list[Any]:
    """The foreign processes that any sample has shown since that event."""
    events = [one for one in host.ask("events")["events"] if one["sequence"] > after_sequence]
    seen = [one for one in events if one["kind"] == "USE" and uuid in one["device_uuids"]]
    return [one["subject"] for one in seen if one["subject"]["kind"] == "FOREIGN"]


def expect_no_foreign_use(host: RealHost, idle: Any, full: Any, after_sequence: int) -> None:
    """A display server may have been there all along. Whatever came since is a worker."""
    earlier = {use["pid"] for use in idle["uses"]}
    uses = [use for use in full["uses"] if use["kind"] == "FOREIGN"]
    uses += foreign_uses(host, idle["uuid"], after_sequence)
    pids = sorted({use["pid"] for use in uses} - earlier)
    grown = max(0, full["foreign_bytes"] - idle["foreign_bytes"])
    text = f"of the holders' own use, {grown} bytes and the processes {pids} counted as foreign"
    host.report.expect(not pids and grown < NOISE_MIB * MiB, text)


def fill(host: RealHost, uuid: str, count: int) -> None:
    """All are granted before any allocates, so only the ledger keeps them apart."""
    expect = host.report.expect
    idle, used_before = host.device(uuid), used_mib(uuid)
    last_event = host.ask("events")["events"][-1]["sequence"]
    share = idle["available_bytes"] // (count + 1)
    with contextlib.ExitStack() as stack:
        workers = []
        for size in [f"{share}B"] * (count - 1) + ["1MiB..1000TiB"]:
            worker = host.start_worker(stack, uuid, size)
            if not (granted := next_line(worker)).isdigit():
                raise CheckError(f"a worker was not granted {size}: {granted}")
            workers.append((worker, granted))
        said = next_line(host.start_worker(stack, uuid, "1MiB"))
        expect(said.startswith("refused"), f"{count} at once fill it; for 1 MiB more: {said}")
        for worker, _ in workers:
            assert worker.stdin is not None
            worker.stdin.write(b"go\n")
        for worker, granted in workers:
            said = next_line(worker)
            expect(said == f"allocated {granted} bytes on {uuid}", f"granted {granted}: {said}")
        full, used = host.device(uuid), used_mib(uuid)
        figures = f"{full['used_bytes']} bytes are used and {full['free_bytes']} free"
        expect(full["overrun_bytes"] == 0, f"{figures}; the overrun is {full['overrun_bytes']}")
        # Otherwise its silence about the daemon would show nothing.
        grew = used is not None and used_before is not None and used - used_before > NOISE_MIB
        expect(bool(processes_on(uuid)) or grew, "nvidia-smi sees the workers")

    def has_come_back() -> bool:
        now = host.device(uuid)
        charged = now["granted_bytes"] + now["orphan_bytes"] + now["held_back_bytes"]
        return bool(charged == 0 and not processes_on(uuid))

    wait_until(has_come_back, "the workers' memory to come back")
    expect_no_foreign_use(host, idle, full, last_event)


def check_each(host: RealHost, gpus: Gpus, config: Path | None) -> int:
    """Returns how many GPUs were filled."""
    idle = {uuid: used_mib(uuid) for uuid in gpus if not processes_on(uuid)}
    filled = 0
    with host.daemon(config):
        records = {record.get("uuid", ""): record for record in host.ask("records")["records"]}
        whole = [uuid for uuid, one in records.items() if not one["facts"]["mig_instance"]]
        host.report.same("the list of GPUs", sorted(whole), "nvidia-smi", sorted(gpus))
        # An instance can hide the whole GPUs from CUDA, unless they are named.
        usable = [uuid for uuid in whole if not records[uuid]["facts"]["mig_mode"]]
        cuda = host.cuda(None if usable == whole else ",".join(usable))
        chosen = cuda if host.visible is None else host.cuda(host.visible)
        for uuid in (uuid for uuid in records if uuid in gpus):
            print(f"{uuid}, of class {records[uuid]['resource_profile']['class']}")
            compare(host, records[uuid], gpus[uuid], cuda.get(uuid))
            device = host.device(uuid)
            if uuid not in idle:
                print("  not filled: other processes use it")
            elif device["cause"] or uuid not in chosen:
                print(f"  not filled: {device['cause'] or 'CUDA does not show it'}")
            else:
                holds_nothing(host, uuid, idle[uuid])
                several = min(4, max(1, device["available_bytes"] // (3 * GiB)))
                for count in sorted({1, several}):
                    fill(host, uuid, count)
                filled += 1
    return filled


def verdict(host: RealHost, gpus: Gpus, config: Path | None) -> Verdict:
    if not gpus:
        return SKIPPED, "skipped: nvidia-smi lists no GPU"
    filled, report = check_each(host, gpus, config), host.report
    if report.failed:
        return report.failure()
    summary = f"{report.held} checks held, and {filled} of {len(gpus)} GPUs were filled"
    if SIMULATED or not filled:
        return SKIPPED, f"skipped: no real GPU was filled ({summary})"
    return PASSED, f"passed: {summary}"


def main() -> int:
    parser = command_line(__doc__)
    parser.add_argument("--config", type=Path, help="for the daemon; default: an empty one")
    config = parser.parse_args().config
    fields = ("name", "pci.bus_id", "memory.total", "driver_version")
    return conclude(lambda host, gpus: verdict(host, gpus, config), *fields)


if __name__ == "__main__":
    sys.exit(main())
