"""What long queues cost, in the ledger alone and in the daemon."""

import contextlib
import itertools
import time
from functools import partial

from footprint import family, idle_shares
from servers import measure
from table import interleave, report, report_ratio

from harness import Api, GiB, MiB, eventually

GPUS = 8


def in_the_ledger(scale):
    sizes = (41, 410) if scale.quick else (41, 410, 4096)
    for shape in ("plain", "random", "blocked", "recalling"):
        timers = {str(size): partial(measure, "queue", shape, size) for size in sizes}
        results = interleave(scale.of(7), **timers)
        columns = {
            (size, key): [figures[key] for figures in results[str(size)]]
            for size in sizes
            for key in ("event", "arrival", "leaving")
        }
        for few, many in itertools.pairwise(sizes):
            what = f"A shrink, {shape} queue, {many:,} waiters / {few}"
            report_ratio(what, columns[many, "event"], columns[few, "event"], "µs", at_most=12)
        leaving, arrival = (columns[sizes[-1], key] for key in ("leaving", "arrival"))
        report_ratio(f"{sizes[-1]:,} leaving at once / arriving", leaving, arrival, "µs", at_most=3)


def seconds_until(host, waiters, began):
    while host.api.GetStatus().waiter_count != waiters:
        time.sleep(0.01)
    return time.perf_counter() - began


@contextlib.contextmanager
def blocked_queue(host, count, times):
    """The shape `blocked` on one connection. Appends the time of its arrival and its leaving."""
    wants = [(40, ["0"])] * (count // 2 - GPUS) + [(74, [str(gpu)]) for gpu in range(GPUS)]
    phases = [wants, [(8, [])] * (count - len(wants))]
    lease = {"lease_only": True, "ttl_ms": 3_600_000, "wait_ms": 3_600_000}
    api, calls, began = Api(host.socket), [], time.perf_counter()
    for phase in phases:
        calls += [
            api.future("Acquire", timeout=3600, bytes=size * GiB, devices=devices, **lease)
            for size, devices in phase
        ]
        arrival = seconds_until(host, len(calls), began)
    yield
    began = time.perf_counter()
    api.close()
    times.append((arrival * 1000, seconds_until(host, 0, began) * 1000))
    for grant in host.api.ListGrants().grants[GPUS:]:
        host.api.Release(grant_id=grant.id)
    eventually(lambda: not any(one.held_back_bytes for one in host.api.GetStatus().devices))


def queues(host, scale):
    in_the_ledger(scale)
    host.start("8xh100", interval="1s")
    holders = [host.gpu_process("30GiB", gpu) for gpu in range(GPUS)]
    for holder in holders:
        host.grant("40GiB", holder=holder)
    count, times = scale.of(1000), []
    for _ in range(scale.of(5)):
        with blocked_queue(host, count, times):
            pass
    arrival, leaving = zip(*times, strict=True)
    report_ratio(f"The daemon, {count:,} leaving / arriving", leaving, arrival, "ms", at_most=3)

    sizes = itertools.count(30 * GiB, 2 * MiB)

    def allocate():
        size = next(sizes)
        for holder in holders:
            assert holder.ask(size).startswith("ok")

    with blocked_queue(host, count, times):
        what = f"Idle with {count:,} waiters"
        report(what, idle_shares(family(host), scale), "% of a core", at_most=1)
        shares = idle_shares(family(host), scale, allocate)
        report("The same, every GPU's use changing each second", shares, "% of a core")
