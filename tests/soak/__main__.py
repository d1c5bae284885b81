"""Runs everything at once on eight simulated GPUs, and checks the promises. See scripts/soak."""

import argparse
import contextlib
import random
import shutil
import signal
import sys
import tempfile
import time

from harness import GiB, eventually
from soak import jobs, serving, upsets, watching
from soak.evidence import Evidence, note
from soak.levels import MOST_GROWTH_AT_REST
from soak.rig import STUCK_S, Rig
from soak.verdict import Verdict, happenings

LANES = {
    serving.client: 10,
    jobs.enforced: 3,
    jobs.preemptible: 4,
    jobs.urgent: 1,
    jobs.strangers: 2,
}
SINGLES = [
    jobs.pairs,
    serving.reload_serve,
    upsets.kill_daemon,
    upsets.reload_daemon,
    upsets.upset_gpus,
    watching.measure,
]
# A short run on a busy machine goes on until everything has happened, for at most this long.
OVERTIME_S = 60
# The daemon and `serve` close what nobody uses within this time.
SETTLING_S = 20


def join(threads):
    deadline = time.monotonic() + STUCK_S
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
        assert not thread.is_alive(), f"{thread.name} is stuck"


def open_lazy_files(rig):
    """A daemon opens its usage, and its readers, only when it first needs them."""
    grant = rig.call("Acquire", bytes=GiB, lease_only=True, ttl_ms=10_000, wait_ms=10_000).grant
    time.sleep(0.1)
    rig.call("Release", grant_id=grant.id)
    rig.call("ListEvents")
    rig.call("GetUsage")


def compare_at_rest(rig, before):
    def is_as_before():
        return all(
            len(now) - len(before[name]) <= MOST_GROWTH_AT_REST[name]
            for name, now in watching.open_files(rig).items()
        )

    eventually(lambda: not rig.call("GetStatus").grant_count, STUCK_S)
    open_lazy_files(rig)
    with contextlib.suppress(AssertionError):
        eventually(is_as_before, SETTLING_S)
    after = watching.open_files(rig)
    for name, files in before.items():
        note("at rest", name=name, before=files, after=after[name])


def soak(rig):
    rig.start_daemon()
    serving.start(rig)
    open_lazy_files(rig)
    eventually(lambda: "probe" in watching.processes(rig))
    before = watching.open_files(rig)

    rig.began = time.monotonic()
    follower = rig.act(watching.follow_events)
    threads = {actor: [rig.act(actor, lane) for lane in range(n)] for actor, n in LANES.items()}
    threads |= {actor: [rig.act(actor)] for actor in SINGLES}
    rig.goes_on(rig.seconds)
    for _ in range(OVERTIME_S):
        if all(happenings(Evidence.read(rig.evidence_file)).values()) or not rig.goes_on(1):
            break

    rig.winding_down.set()
    join(threads[serving.client] + threads[serving.reload_serve])
    # Idle models would keep the jobs of a lower priority waiting for ever.
    serving.unload_all(rig)
    join(thread for lanes in threads.values() for thread in lanes)
    compare_at_rest(rig, before)
    rig.quiet.set()
    join([follower])
    rig.served.process.terminate()
    assert rig.served.process.wait(STUCK_S) == 0
    rig.host.stop()


def keep_logs(rig):
    folder = tempfile.mkdtemp(prefix="gpuadmit-soak-")
    for log in rig.host.folder.glob("*.log"):
        shutil.copy(log, folder)
    print(f"The logs are in {folder}")


def main():
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, metavar="N", help="default: 30")
    parser.add_argument(
        "--seed", type=int, metavar="S", help="repeats the choices, though not their timing"
    )
    arguments = parser.parse_args()
    if not 0 < arguments.minutes <= 24 * 60:
        parser.error("--minutes must be above 0, and at most a day")
    seed = random.randrange(10**6) if arguments.seed is None else arguments.seed
    print(f"{arguments.minutes:g} minutes on eight simulated GPUs, with seed {seed}.", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    rig, has_passed = Rig(60 * arguments.minutes, seed), False
    try:
        with rig.guarded("the soak"):
            soak(rig)
        verdict = Verdict(Evidence.read(rig.evidence_file), rig.seconds, rig.most_request_ids)
        print(verdict)
        has_passed = not verdict.problems
    finally:
        if not has_passed:
            keep_logs(rig)
        rig.close()
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
