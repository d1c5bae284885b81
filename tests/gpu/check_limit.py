#!/usr/bin/env python3
"""Checks `gpuadmit run --enforce` on this host's first idle GPU, with a daemon of its own.

The driver, the CUDA runtime and PyTorch each fill a limit, and must run out of memory one step
later. A neighbour that was granted all the rest must then get every byte of it. Run it with a
Python that has PyTorch for CUDA: it does not pass while one of the ways is left out.

Exit status: 0 passed, 1 failed, 77 skipped.
"""

from __future__ import annotations

import contextlib
import json
import statistics
import subprocess
import sys

from filler import STEP, WAYS
from real_host import (
    FILLER,
    PASSED,
    SIMULATED,
    SKIPPED,
    CheckError,
    GiB,
    Gpus,
    RealHost,
    Verdict,
    command_line,
    conclude,
    next_line,
    output_of,
    processes_on,
    running,
    wait_until,
)

LIMIT = 4 * GiB


def filler_command(host: RealHost, uuid: str, flag: str, way: str) -> list[str]:
    options = [f"--device={uuid}", f"--mem={LIMIT}B", "--wait=60s", flag]
    return [f"{host.programs}/gpuadmit", "run", *options, "--", *FILLER, way]


def fill_limit(host: RealHost, uuid: str, way: str) -> bool:
    """Returns whether that way is at hand."""
    expect = host.report.expect
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = filler_command(host, uuid, "--enforce", way)
        filler = stack.enter_context(running(*command, env=host.env, **pipes))
        if not (line := next_line(filler)):
            if filler.wait() != SKIPPED:
                raise CheckError(f"{way} exited with status {filler.returncode}")
            return False
        seen = json.loads(line)
        expect(seen["total"] == LIMIT, f"{way} is shown {seen['total']} of {LIMIT} bytes")
        # PyTorch's expandable segments take pages of 20 MiB, of which the last does not fit.
        least = LIMIT - STEP if way == "torch-expandable" else LIMIT
        expect(least <= seen["allocated"] <= LIMIT, f"it allocates {seen['allocated']} bytes")
        (grant,) = host.ask("grants")["grants"]
        use = grant["devices"][0]
        text = f"with {use['used_bytes']} bytes in use, it overruns by {use['overrun_bytes']}"
        expect(use["overrun_bytes"] == 0, text)
        expect(grant["enforced"], "its grant is shown as enforced")

        neighbour = host.start_worker(stack, uuid, "1MiB..1000TiB")
        granted = next_line(neighbour)
        assert neighbour.stdin is not None
        neighbour.stdin.write(b"go\n")
        said = next_line(neighbour)
        expect(said.startswith(f"allocated {granted} "), f"its neighbour gets the rest: {said}")
    wait_until(lambda: not processes_on(uuid), "the memory to come back")
    return True


def time_allocations(host: RealHost, uuid: str) -> float:
    """The median ratio of rounds with the limit and without."""

    def once(flag: str) -> float:
        return float(output_of(*filler_command(host, uuid, flag, "time"), env=host.env))

    rounds = [(once("--enforce"), once("--no-enforce")) for _ in range(9)]
    ours, bare = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"  cuMemAlloc of 2 MiB takes {ours:.0f} ns with the limit, and {bare:.0f} without")
    return statistics.median(ours / bare for ours, bare in rounds)


def verdict(host: RealHost, gpus: Gpus) -> Verdict:
    if not (uuid := host.first_idle(gpus)):
        return SKIPPED, "skipped: no GPU is idle"
    # The runtime needs private parts of the driver, which the stand-in lacks.
    ways = [way for way in WAYS if not SIMULATED or way.startswith("driver")]
    with host.daemon():
        done = [way for way in ways if fill_limit(host, uuid, way)]
        ratio = time_allocations(host, uuid)
    report = host.report
    if not SIMULATED:
        report.expect(ratio <= 1.02, f"cuMemAlloc takes {ratio:.3f} times as long; at most 1.02")
    if report.failed:
        return report.failure()
    if left_out := [way for way in WAYS if way not in done]:
        return SKIPPED, f"skipped: {report.held} checks held, without {', '.join(left_out)}"
    return PASSED, f"passed: {report.held} checks held"


if __name__ == "__main__":
    command_line(__doc__).parse_args()
    sys.exit(conclude(verdict))
