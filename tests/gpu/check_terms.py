#!/usr/bin/env python3
"""Calibrates this host's first idle GPU, with a daemon of its own, and checks its class.

Exit status: 0 passed, 1 failed, 77 skipped.
"""

from __future__ import annotations

import json
import sys

from real_host import (
    FAILED,
    PASSED,
    SIMULATED,
    SKIPPED,
    Gpus,
    RealHost,
    Verdict,
    command_line,
    conclude,
    output_of,
)


def compare(host: RealHost, uuid: str) -> None:
    command = [f"{host.programs}/gpuadmit", "calibrate", "--json", "--wait=10s", uuid]
    output = json.loads(output_of(*command, env=host.env))
    print(output["text"])
    (record,) = (one for one in host.ask("records")["records"] if one["uuid"] == uuid)
    name, terms = (record["resource_profile"][key] for key in ("class", "terms"))
    measured = output["measured"]
    for key, seen in (
        ("driver_fixed_bytes", measured["fixed_bytes"] + measured["slack_bytes"]),
        ("driver_budget_per_mille", round(measured["per_mille"], 2)),
    ):
        host.report.expect(seen <= terms[key], f"{key}: {seen} measured, {terms[key]} in {name}")


def verdict(host: RealHost, gpus: Gpus) -> Verdict:
    if not (uuid := host.first_idle(gpus)):
        return SKIPPED, "skipped: no GPU is idle"
    with host.daemon():
        compare(host, uuid)
    if host.report.failed:
        return FAILED, "failed: the class's terms are too small"
    return (SKIPPED, "skipped: no real GPU was measured") if SIMULATED else (PASSED, "passed")


if __name__ == "__main__":
    command_line(__doc__).parse_args()
    sys.exit(conclude(verdict))
