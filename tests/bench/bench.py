"""Measures the daemon beside its floor and its peers. Run it through scripts/bench."""

import argparse
from pathlib import Path

import footprint
import limit
import pods
import queues
import replay
import request_traces
import serving
import sharing
import speed
import traces
from servers import quiet_host
from table import Scale

PARTS = {
    "calls": speed.calls,
    "ledger": speed.ledger,
    "queues": queues.queues,
    "sharing": sharing.costs,
    "handover": speed.handover,
    "restart": speed.restart,
    "run": speed.run,
    "idle": footprint.idle,
    "mig": footprint.idle_with_instances,
    "growth": footprint.growth,
    "limit": limit.costs,
    "serve": serving.compare,
    "replay": replay.compare_policies,
    "kubernetes": pods.costs,
}


def main():
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}, traces, requests"
    )
    parser.add_argument(
        "--trace", action="append", default=[], metavar="CSV", help="for traces; may be repeated"
    )
    parser.add_argument(
        "--requests", action="append", default=[], metavar="CSV", help="the same for requests"
    )
    parser.add_argument("--quick", action="store_true", help="too short to trust; a smoke test")
    arguments = parser.parse_args()
    try:
        jobs = {Path(path).name: traces.read_jobs(path) for path in arguments.trace}
        asked = {Path(one).name: request_traces.read_requests(one) for one in arguments.requests}
    except (OSError, ValueError) as error:
        parser.error(str(error))
    parts = PARTS | {
        "traces": lambda _host, _scale: traces.replay(jobs),
        "requests": lambda _host, _scale: request_traces.replay(asked),
    }
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    print("The GPUs are simulated. Each figure is the median of its rounds (least to most).")
    # That one installs a cluster, so a smoke test must name it.
    usual = [name for name in parts if not (arguments.quick and name == "kubernetes")]
    for name in arguments.parts or usual:
        with quiet_host() as host:
            parts[name](host, Scale(arguments.quick))


if __name__ == "__main__":
    main()
