"""A job that fills its grant in steps, and holds it. Usage: NAME SECONDS polite|greedy|stubborn"""

import os
import signal
import sys
import time

from soak.evidence import note
from soak.programs.memory import GPUS, GRANT, STEPS, Memory


def dawdle(*_):
    """Outlasts its grace, so that a recall needs SIGKILL. After a fault none comes."""
    time.sleep(2)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


def main(name, seconds, manner):
    if manner == "stubborn":
        signal.signal(signal.SIGTERM, dawdle)
    restarts = int(os.environ.get("GPUADMIT_RESTARTS", 0))
    if restarts:
        note("requeued", name=name, grant=GRANT)
    # As if from a checkpoint, so that it ends however often it is recalled.
    pause = float(seconds) / (1 + restarts) / STEPS
    parts = [Memory(name, place) for place in range(len(GPUS))]
    # While it has taken only a part, free memory says nothing of what can be granted.
    for _ in range(STEPS - 1):
        for part in parts:
            part.take_step()
        time.sleep(pause / 2)
    for part in parts:
        part.fill()
        if manner == "greedy":
            part.try_to_exceed()
    time.sleep(pause * (STEPS + 1) / 2)


if __name__ == "__main__":
    main(*sys.argv[1:])
