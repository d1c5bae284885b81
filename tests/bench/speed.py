"""How long things take."""

import contextlib
import shutil
import socket
import subprocess
import time
from functools import partial

from servers import QUIET, measure, quiet_host, start_etcd, start_floor, start_redis
from table import interleave, report, report_ratio

from harness import BIN, Api, GiB, MiB, eventually

# Two steps from the empty call towards the daemon, which decide nothing.
FLOORS = {"canned": "A canned grant", "committing": "A canned grant and one commit"}


def calls(host, scale):
    addresses = {"gpuadmit": host.start("8xh100", interval="1s").socket}
    addresses |= {kind: start_floor(host, kind) for kind in ("empty", *FLOORS)}
    crowded = list(addresses)
    for kind, program, start in (
        ("etcd", "etcd", start_etcd),
        ("redis", "redis-server", start_redis),
    ):
        if shutil.which(program):
            addresses[kind] = start(host)
        else:
            print(f"{program} is not installed, so it is left out")

    def timer(kind, clients, pairs):
        return partial(measure, "calls", kind, addresses[kind], clients, scale.of(pairs))

    results = interleave(
        scale.of(15),
        **{kind: timer(kind, 1, 300 if kind == "etcd" else 3000) for kind in addresses},
        **{f"{kind}_16": timer(kind, 16, 300) for kind in crowded},
        reserve_1=partial(measure, "reservations", host.socket, 1),
        reserve_2=partial(measure, "reservations", host.socket, 2),
    )

    def column(name, *keys):
        return [sum(figures[key] for key in keys) for figures in results[name]]

    for call in ("acquire", "release"):
        ours, floor = (column(name, f"{call}_median") for name in ("gpuadmit", "committing"))
        report_ratio(f"{call.title()} median / one commit", ours, floor, "µs", at_most=1.5)
        ours, floor = (column(name, f"{call}_p99") for name in ("gpuadmit", "committing"))
        report_ratio(f"{call.title()} p99 / one commit", ours, floor, "µs")
    ours, floor = column("gpuadmit_16", "per_second"), column("committing_16", "per_second")
    report_ratio("Decisions, 16 clients / one commit each", ours, floor, "a second", at_least=0.8)
    for kind, what in FLOORS.items():
        for suffix, key, unit in (("", "acquire_median", "µs"), ("_16", "per_second", "a second")):
            above, below = (column(name + suffix, key) for name in (kind, "empty"))
            report_ratio(f"{what}{suffix and ', 16 clients'} / empty", above, below, unit)
    ours = column("gpuadmit", "acquire_median")
    if "etcd" in results:
        report_ratio("etcd transaction / Acquire", column("etcd", "acquire_median"), ours, "µs")
    if "redis" in results:
        script = column("redis", "acquire_median")
        report_ratio("Redis script / Acquire", script, ours, "µs")
        for threads in (1, 2):
            what = f"Redis script / try_reserve and return, {threads} thread(s)"
            report_ratio(what, script, column(f"reserve_{threads}", "pair"), "µs", at_least=500)


def ledger(_host, scale):
    def median(grants, of="decisions"):
        return lambda: measure(of, grants)["median"]

    results = interleave(scale.of(9), many=median(5000), few=median(50))
    what = "Decision with 5,000 grants / with 50"
    report_ratio(what, results["many"], results["few"], "µs", at_most=2)
    results = interleave(scale.of(9), many=median(1000, "choice"), few=median(100, "choice"))
    what = "Choosing among 1,000 recallable grants / 100"
    report_ratio(what, results["many"], results["few"], "µs", at_most=12)


def time_handover(api, start):
    """From `start()`, which gives the waiter's call, until its grant."""
    began = time.perf_counter()
    grant = start().result().grant
    elapsed = (time.perf_counter() - began) * 1000
    assert api.Release(grant_id=grant.id).released
    return elapsed


def handover(host, scale):
    api = host.start("h100", interval="1s").api
    ask = partial(api.future, "Acquire", bytes=60 * GiB, wait_ms=30_000)

    def after_a_death():
        holder = host.gpu_process("60GiB")
        host.grant("60GiB", holder=holder)
        waiter = ask()
        eventually(lambda: api.GetStatus().waiter_count)
        elapsed = time_handover(api, lambda: holder.kill() or waiter)
        host.end(holder)
        return elapsed

    def by_a_recall():
        job = ["gpuadmit-sim", "use", 0, "60GiB"]
        holder = host.spawn("gpuadmit", "run", "--preemptible", "--mem", "60GiB", "--", *job)
        assert holder.line().startswith("ok")
        api.GetStatus(fresh=True)  # for a sample that shows its use, as the other holder has had
        elapsed = time_handover(api, ask)
        assert holder.wait() == 75
        host.end(holder)
        return elapsed

    results = interleave(scale.of(100), death=after_a_death, recall=by_a_recall)
    report("SIGKILL of a holder until the waiter's grant", results["death"], "ms", at_most=10)
    what = "A waiter's arrival until `run` has yielded / that"
    report_ratio(what, results["recall"], results["death"], "ms", at_most=3)


def hold(host, count):
    """That many small grants, each bound to a process of its own."""
    no_pipes = {"stdin": subprocess.DEVNULL, **QUIET}
    for _ in range(count):
        assert host.api.Acquire(bytes=MiB, pid=host.idler(**no_pipes).pid).HasField("grant")


def time_restart(host, grants):
    host.crash()
    time.sleep(0.05)  # for the old probe to go
    began = time.perf_counter()
    host.daemon = host.spawn(*host.daemon_command(), **QUIET)
    while True:
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(host.socket)) == 0:
                break
        time.sleep(0.0002)
    with contextlib.closing(Api(host.socket)) as api:
        answer = api.Acquire(bytes=MiB, dry_run=True)
        elapsed = (time.perf_counter() - began) * 1000
        assert answer.HasField("grant")
        assert api.GetStatus().grant_count == grants
    return elapsed


def restart(host, scale):
    grants = scale.of(500)
    hold(host.start("8xh100", interval="1s"), grants)
    with quiet_host() as empty:
        empty.start("8xh100", interval="1s")
        full, none = partial(time_restart, host, grants), partial(time_restart, empty, 0)
        results = interleave(scale.of(31), full=full, none=none)
    what = f"Restart with {grants} grants / with none"
    report_ratio(what, results["full"], results["none"], "ms", at_most=1.5)


def run(host, scale):
    host.start("8xh100", interval="1s")

    def once(pause):
        time.sleep(pause)
        began = time.perf_counter()
        subprocess.run(
            [BIN / "gpuadmit", "run", "--mem", "1GiB", "--", "true"], env=host.env, check=True
        )
        return (time.perf_counter() - began) * 1000

    report("gpuadmit run -- true", [once(0) for _ in range(scale.of(100))], "ms", at_most=50)
    # Pauses of every length, since gRPC's threads behave otherwise after a second with no call.
    after_pauses = [once(1 + step * 0.037) for step in range(scale.of(30))]
    report("The same after 1 to 2 s of quiet", after_pauses, "ms", at_most=50)
