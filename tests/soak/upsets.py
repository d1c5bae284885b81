"""What goes wrong on the host, and what its admin does: kills, reloads, faults and resets."""

import contextlib
import itertools
import time

import grpc

from harness import eventually
from soak.evidence import note
from soak.rig import KILLS_UNTIL, RESETS_UNTIL, STUCK_S

FAULTED, NO_DAEMON_STATUS = 4, 5
NEEDS_A_RESET = [("xid", 119), ("require-reset",), ("recovery-action", 1)]


def rounds(rig, until, steps):
    """The steps in turn, until that share of the run. However slow it is, each comes once."""
    yield from steps
    yield from itertools.takewhile(lambda _: rig.progress() < until, itertools.cycle(steps))


def kill_daemon(rig, dice):
    for signal in rounds(rig, KILLS_UNTIL, ["SIGKILL", "SIGTERM", "SIGKILL"]):
        with rig.daemon_stays:
            began, daemon = time.time(), rig.host.daemon
            (rig.host.crash if signal == "SIGKILL" else rig.host.stop)()
            note("daemon killed", signal=signal, began=began)
            time.sleep(rig.pause(dice.choice([0, 0.3, 2])))
            rig.host.start()
            # By the end of the run its pid may be another's.
            rig.host.end(daemon)
        if not rig.goes_on(rig.pause(dice.uniform(1, 10))):
            return


def reload_daemon(rig, dice):
    while rig.goes_on(rig.pause(dice.uniform(3, 8))):
        rig.write_config(
            placement=dice.choice(["pack", "spread"]),
            fair_share=dice.random() < 0.5,
            hold=dice.choice(["2s", "30m"]),
        )
        with rig.daemon_stays:
            rig.host.cli("reload")
        note("daemon reloaded")


def status_of(rig, gpu):
    return next(one for one in rig.call("GetStatus", fresh=True).devices if one.uuid == gpu)


def recall_all(rig, gpu):
    for grant in rig.call("ListGrants").grants:
        if any(device.uuid == gpu for device in grant.devices) and not grant.HasField("recall"):
            note("asked to stop", grant=grant.id)
            # It may have ended meanwhile.
            with contextlib.suppress(grpc.RpcError):
                rig.api.RecallGrant(grant_id=grant.id)


def reset(rig, gpu):
    """Recalls whoever is in the way. A stranger that comes at the last moment fails a try."""
    deadline = time.monotonic() + STUCK_S
    while True:
        command = rig.host.spawn("gpuadmit-sim", "exec", "gpuadmit", "reset", gpu)
        while command.poll() is None and time.monotonic() < deadline:
            time.sleep(0.2)
            recall_all(rig, gpu)
        done = command.finish(1)
        rig.host.end(command)
        if done.returncode == 0:
            return note("reset", gpu=gpu)
        assert done.returncode == NO_DAEMON_STATUS or "In use by" in done.stderr, done
        assert time.monotonic() < deadline, done


def clear_fault(rig, gpu):
    eventually(lambda: not status_of(rig, gpu).orphan_bytes, STUCK_S)
    with rig.daemon_stays:
        rig.host.cli("resume", gpu, "--clear-fault")


def fault(rig, gpu, how, repair):
    # The driver keeps no Xid for a daemon that is away.
    with rig.daemon_stays:
        began = time.time()
        rig.host.sim(how[0], gpu, *how[1:])
        eventually(lambda: status_of(rig, gpu).health == FAULTED)
        noticed = time.time()
    try:
        time.sleep(rig.pause(1))
        repair(rig, gpu)
    finally:
        note("fault", gpu=gpu, how=how, began=began, noticed=noticed)


def upset(rig, dice, what):
    """On a GPU that has a model, if any has."""
    grants = [one for one in rig.call("ListGrants").grants if one.label.startswith("model")]
    gpu = dice.choice([one.devices[0].uuid for one in grants] or rig.gpus)
    # This one is an application's own, and must disturb nobody.
    rig.host.sim("xid", dice.choice(rig.gpus), 13)
    if what == "reset":
        reset(rig, gpu)
    elif what == "fault and reset":
        fault(rig, gpu, dice.choice(NEEDS_A_RESET), reset)
    else:
        fault(rig, gpu, ("xid", 79), clear_fault)


def upset_gpus(rig, dice):
    early = rounds(rig, RESETS_UNTIL, ["fault and reset", "reset", "fault"])
    steps = itertools.chain(early, itertools.repeat("fault"))
    while rig.goes_on(rig.pause(dice.uniform(4, 10))):
        upset(rig, dice, next(steps))
