"""Measures the daemon beside its floor and its peers. Run it through scripts/bench."""

import argparse

import footprint
import replay
import speed
from servers import quiet_host
from table import Scale

PARTS = {
    "calls": speed.calls,
    "ledger": speed.ledger,
    "handover": speed.handover,
    "restart": speed.restart,
    "run": speed.run,
    "idle": footprint.idle,
    "soak": footprint.soak,
    "replay": replay.compare_policies,
}


def main():
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--quick", action="store_true", help="too short to trust; a smoke test")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    print("The GPUs are simulated. Each figure is the median of its rounds (least to most).")
    for name in arguments.parts or PARTS:
        with quiet_host() as host:
            PARTS[name](host, Scale(arguments.quick))


if __name__ == "__main__":
    main()
