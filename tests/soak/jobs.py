"""The load beside `serve`: jobs under `gpuadmit run`, strangers, and a stream of tiny grants."""

import itertools
import subprocess
import sys
import time

from harness import MiB
from soak.evidence import note
from soak.rig import PAIRS_PER_S

JOB = [sys.executable, "-S", "-m", "soak.programs.job"]
URGENT = 5


def run(rig, name, gib, seconds, words, manner="polite"):
    command = ["gpuadmit", "run", "--mem", f"{gib}GiB", "--label", name, *words, "--", *JOB]
    with rig.daemon_stays, (rig.host.folder / "jobs.log").open("a") as log:
        began = time.time()
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        job = rig.host.spawn("gpuadmit-sim", "exec", *command, name, seconds, manner, **streams)
    note("job ended", name=name, began=began, status=job.wait(), requeues="--requeue" in words)
    rig.host.end(job)


def names(rig, kind, lane):
    """Each job has a label of its own, so that what the daemon keeps by label must be bounded."""
    numbers = itertools.takewhile(lambda _: rig.goes_on(), itertools.count())
    return (f"{kind}-{lane}-{number}" for number in numbers)


def enforced(rig, dice, lane):
    for name, manner in zip(names(rig, "enforced", lane), itertools.cycle(["greedy", "polite"])):
        words = ["--enforce", "--gpus", dice.choice([1, 1, 2]), dice.choice(["--pack", "--spread"])]
        run(rig, name, dice.randint(2, 24), dice.uniform(1, 3), words, manner)


def preemptible(rig, dice, lane):
    """Lane 0 lives on what is left over. The others may recall idle models."""
    priority, most_gib = (0, 40) if lane else (-1, 10)
    for name in names(rig, "preemptible", lane):
        words = ["--preemptible", "--requeue", "--grace", "500ms", f"--priority={priority}"]
        words += dice.choice([[], ["--enforce"]])
        manner = dice.choice(["polite", "polite", "stubborn"])
        run(rig, name, dice.randint(4, most_gib), dice.uniform(3, 6), words, manner)


def urgent(rig, dice, lane):
    """Each wants nearly all of one GPU: in turn a preemptible job's, and a model's."""
    for name, prey in zip(names(rig, "urgent", lane), itertools.cycle(["preemptible", "model"])):
        grants = [one for one in rig.call("ListGrants").grants if one.label.startswith(prey)]
        gpu = dice.choice([one.devices[0].uuid for one in grants] or rig.gpus)
        words = ["--priority", URGENT, "--device", gpu, *dice.choice([[], ["--enforce"]])]
        run(rig, name, dice.randint(66, 76), dice.uniform(0.3, 1), words)
        rig.goes_on(rig.pause(dice.uniform(0, 2)))


def strangers(rig, dice, _lane):
    while rig.goes_on(rig.pause(dice.uniform(0.5, 4))):
        gpu, size, began = dice.choice(rig.gpus), dice.randint(1024, 24 * 1024) * MiB, time.time()
        stranger = rig.host.spawn("gpuadmit-sim", "use", gpu, f"{size}B")
        has_landed, landed = stranger.stdout.readline().startswith(b"ok"), time.time()
        if has_landed:
            rig.goes_on(rig.pause(dice.uniform(2, 6)))
        rig.host.end(stranger)
        if has_landed:
            note("stranger left", gpu=gpu, bytes=size, began=began, landed=landed)


def pairs(rig, _dice):
    """Acquires and releases, to fill the history and the log of request ids to their bounds."""
    request = {"bytes": MiB, "lease_only": True, "ttl_ms": 10_000, "label": "pair"}
    ids = (f"pair-{number}" for number in itertools.count())
    while rig.goes_on():
        began, granted = time.monotonic(), 0
        for request_id in itertools.islice(ids, PAIRS_PER_S // 4):
            answer = rig.call("Acquire", request_id=request_id, **request)
            if answer.HasField("grant"):
                rig.call("Release", grant_id=answer.grant.id)
                granted += 1
        note("pairs", count=granted)
        rig.goes_on(began + 0.25 - time.monotonic())
