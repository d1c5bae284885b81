"""What the daemon costs the host."""

import re
import time
from pathlib import Path

from servers import PROGRAM, measure
from table import report

from harness import GiB, MiB, gpu, machine


def family(host):
    """The /proc folders of the daemon and its probe."""
    return [Path(f"/proc/{pid}") for pid in (host.daemon.pid, *host.probes())]


def cpu_seconds(processes):
    files = [file for process in processes for file in process.glob("task/*/schedstat")]
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def resident_mib(processes):
    """Pages that they share are counted twice."""
    texts = [(process / "status").read_text() for process in processes]
    return sum(int(re.search(r"VmRSS:\s*(\d+)", text)[1]) for text in texts) / 1024


def idle_shares(processes, scale, each_second=lambda: None):
    """Percentages of a core."""
    time.sleep(scale.of(3))
    shares = []
    for _ in range(scale.of(5)):
        began, used = time.monotonic(), cpu_seconds(processes)
        for _ in range(scale.of(10)):
            each_second()
            time.sleep(1)
        shares.append(100 * (cpu_seconds(processes) - used) / (time.monotonic() - began))
    return shares


def watch_idle(host, scale, what, percent=0.2, mib=50):
    report(f"{what}, CPU", idle_shares(family(host), scale), "% of a core", at_most=percent)
    report(f"{what}, resident", [resident_mib(family(host))], "MiB", at_most=mib)


def idle(host, scale):
    host.start("8xh100", interval="1s")
    holders = [host.spawn("sh") for _ in range(100)]
    grants = [host.api.Acquire(bytes=GiB, pid=holder.pid).grant for holder in holders]
    watch_idle(host, scale, "Idle with 8 GPUs and 100 grants")
    for holder, grant in zip(holders, grants, strict=True):
        assert holder.ask(f"exec gpuadmit-sim use {grant.devices[0].uuid} 1GiB").startswith("ok")
    watch_idle(host, scale, "The same with each holder on its GPU")
    floor = host.spawn("gpuadmit-sim", "exec", PROGRAM, "samples")
    shares = idle_shares([Path(f"/proc/{floor.pid}")], scale)
    assert floor.poll() is None
    report("Its floor: only the calls to the stand-in driver", shares, "% of a core")


def idle_with_instances(host, scale):
    host.start(machine(*[gpu(instances=["1g.10gb"] * 7)] * 8), interval="1s")
    watch_idle(host, scale, "Idle with 8 GPUs of 7 instances", 0.5, 60)
    holders = [host.spawn("sh") for _ in range(56)]
    for holder in holders:
        (device,) = host.api.Acquire(bytes=4 * GiB, pid=holder.pid).grant.devices
        assert holder.ask(f"exec gpuadmit-sim use {device.uuid} 4GiB").startswith("ok")
    watch_idle(host, scale, "The same with a holder on each instance", 0.5, 60)


def growth(host, scale):
    host.start("8xh100", interval="1s")
    clients, each, steps = 4, scale.of(25_000), scale.of(10)
    for step in range(1, steps + 1):
        measure("calls", "gpuadmit", host.socket, clients, each)
        if step in (1, steps // 2, steps):
            stored = sum(file.stat().st_size for file in host.state.iterdir()) / MiB
            what = f"After {step * clients * each:,} pairs"
            resident = resident_mib(family(host))
            print(f"{what:<52} {resident:.1f} MiB resident, {stored:.1f} MiB stored")
