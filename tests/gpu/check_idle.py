#!/usr/bin/env python3
"""Checks that the daemon tells work from rest on this host's first idle GPU.

Two holders with --yield-when-idle share the GPU. One runs kernels while the other sleeps, and then
they swap. Neither changes its memory, so only the driver's samples of utilization tell them apart.

Exit status: 0 passed, 1 failed, 77 skipped.
"""

from __future__ import annotations

import contextlib
import subprocess
import sys
import time

from real_host import (
    FILLER,
    PASSED,
    SIMULATED,
    SKIPPED,
    CheckError,
    Gpus,
    RealHost,
    Verdict,
    command_line,
    conclude,
    next_line,
    running,
)

# Several of the daemon's samples, and of the driver's, which come up to a second apart.
IDLE_AFTER_S = 3
# By then the daemon must have noticed who works and who rests.
NOTICED_WITHIN_S = 12
POLL_S = 0.25

States = dict[str, str]  # "idle", "busy" or "unknown", by the holder's label


def start_holder(
    host: RealHost, stack: contextlib.ExitStack, uuid: str, label: str
) -> subprocess.Popen[bytes]:
    command = [f"{host.programs}/gpuadmit", "run", f"--device={uuid}", "--mem=256MiB", "--wait=0"]
    command += [f"--label={label}", f"--yield-when-idle={IDLE_AFTER_S}s", "--", *FILLER, "obey"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return stack.enter_context(running(*command, env=host.env, **pipes))


def tell(holder: subprocess.Popen[bytes], order: str) -> None:
    assert holder.stdin is not None
    with contextlib.suppress(BrokenPipeError):
        holder.stdin.write(f"{order}\n".encode())
    if next_line(holder) != order:
        raise CheckError(f"a holder exited with status {holder.wait()} when told to {order}")


def states_of(host: RealHost) -> States:
    return {
        one["label"]: "unknown" if one["idle_for_ms"] is None else "idle" if one["idle"] else "busy"
        for one in host.ask("grants")["grants"]
    }


def watch(host: RealHost, expected: States) -> list[States]:
    """What the daemon shows once it has noticed, for longer than a holder takes to become idle."""
    deadline = time.monotonic() + NOTICED_WITHIN_S
    while states_of(host) != expected and time.monotonic() < deadline:
        time.sleep(POLL_S)
    seen, end = [], time.monotonic() + IDLE_AFTER_S + 1
    while time.monotonic() < end:
        seen.append(states_of(host))
        time.sleep(POLL_S)
    return seen


def verdict(host: RealHost, gpus: Gpus) -> Verdict:
    if not (uuid := host.first_idle(gpus)):
        return SKIPPED, "skipped: no GPU is idle"
    report = host.report
    with host.daemon(), contextlib.ExitStack() as stack:
        holders = {label: start_holder(host, stack, uuid, label) for label in ("first", "second")}
        for working, resting in (("first", "second"), ("second", "first")):
            tell(holders[working], "work")
            tell(holders[resting], "rest")
            expected = {working: "busy", resting: "idle"}
            seen = watch(host, expected)
            for label, does in ((working, "works"), (resting, "rests")):
                shown = sorted({states.get(label, "gone") for states in seen})
                text = f"the holder that {does} is shown as {' and '.join(shown)}"
                report.expect(shown == [expected[label]], text)
            if report.failed:
                return report.failure()
    if SIMULATED:
        return SKIPPED, f"skipped: no real GPU was watched ({report.held} checks held)"
    return PASSED, f"passed: {report.held} checks held"


if __name__ == "__main__":
    command_line(__doc__).parse_args()
    sys.exit(conclude(verdict))
